"""The dimensions of a `PersonClip`, and the feature extractor and scorers that use it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor

from tubeflow.networks.batch_executor import stack_arrays
from tubeflow.networks.classification.chain import Chain
from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH
from tubeflow.networks.classification.person_clip_streams import RgbStream
from tubeflow.networks.protocols import PersonClip

CLIP_FRAMES = 16
#: The side of a clip in pixels. It exceeds the streams' input, `VIEW_SIZE`, to allow random crops.
CLIP_SIZE = 40
VIEW_SIZE = 32


def crop_centre(clips: PersonClip[Tensor]) -> PersonClip[Tensor]:
    """Crop the parts and the flow of a batch to the central `VIEW_SIZE` square."""
    centre = slice((CLIP_SIZE - VIEW_SIZE) // 2, (CLIP_SIZE + VIEW_SIZE) // 2)
    parts, flow = (cue[:, :, centre, centre] for cue in (clips.parts, clips.flow))
    return clips._replace(parts=parts, flow=flow)


@dataclass(frozen=True)
class PersonClipExtractor:
    """A `FeatureExtractor`: the pose and flow streams' features, then the image embeddings' change
    and mean. The RGB stream only standardises those two, so it is left to the scorer."""

    chain: Chain

    @torch.inference_mode()
    def extract_embeddings(self, clips: Sequence[PersonClip[NDArray]]) -> NDArray[np.float32]:
        """Return embeddings (N, E) that end with the mean image embedding."""
        fields = zip(*clips, strict=True)
        batch = PersonClip(*(stack_arrays(arrays).to(self.chain.device) for arrays in fields))
        batch = crop_centre(batch)
        streams = (stream for stream in self.chain.streams if not isinstance(stream, RgbStream))
        features = [stream(batch) for stream in streams]
        return torch.cat([*features, batch.appearance.flip(1).flatten(1)], 1).cpu().numpy()


@dataclass
class PersonClipScorer:
    """An `ActionScorer` of the trained labels, using the chain's links."""

    chain: Chain

    @torch.inference_mode()
    def compute_logits(
        self, embeddings: NDArray[np.float32], times_s: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Return the last link's logits (N, action_count + 1)."""
        remaining = torch.tensor(embeddings, device=self.chain.device)
        appearance = remaining[:, -2 * APPEARANCE_WIDTH :].unflatten(1, (2, -1)).flip(1)
        features = []
        for stream in self.chain.streams:
            if isinstance(stream, RgbStream):
                features.append(stream.standardize_appearance(appearance))
            else:
                features.append(remaining[:, : stream.width])
                remaining = remaining[:, features[-1].shape[1] :]
        return self.chain.classify_features(torch.cat(features, 1))[-1].cpu().numpy()

    def compute_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the softmax of each row, without the class for no action."""
        return softmax(logits, 1)[:, :-1]
