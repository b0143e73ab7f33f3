"""A store of synthetic embeddings, in which each action shifts the features in one direction."""

from dataclasses import replace

import numpy as np
import pytest

from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord, VideoResult
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.retrieval.collection import Collection
from tubeflow.tasks.retrieval.similarity_search import load_query_weights

FPS, FRAME_COUNT, STRIDE = 25, 200, 5
ACTIONS = ("riding a horse", "climbing")


@pytest.fixture(scope="session")
def action_directions():
    weights = load_query_weights(ACTIONS)[0]
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


@pytest.fixture(scope="session")
def descriptor_model(tmp_path_factory):
    """A model of the architecture `descriptor`, with a random head."""
    from tubeflow.networks.classification.multi_label_head import MultiLabelHead
    from tubeflow.networks.loading.model_card import SEGMENTER_FILE, ModelCard, read_card
    from tubeflow.networks.loading.model_loader import save_model

    card = ModelCard(
        directory=tmp_path_factory.mktemp("model"), name="base", labels=("stand", "wave"),
        network={"net": "descriptors"}, settings=["people.min_size=0"], training={}, trained_on={},
    )  # fmt: skip
    save_model(card, read_card("jhmdb").directory / SEGMENTER_FILE, MultiLabelHead(card.labels))
    return card.directory


@pytest.fixture(scope="session")
def write_collection(action_directions):
    """A function that writes v0.mp4 to v15.mp4, and old.mp4, which has no embeddings.

    Each video has a large bystander (actor 0) and a smaller actor 1, who from 2 s to 4 s performs
    ACTIONS[0] in v0 to v4, and ACTIONS[1] in v5 to v9.
    """

    def write_store(directory, model, embedding_size=842):
        random, config = np.random.default_rng(0), RunConfig.load_for_model(model, [])
        frames = np.tile(np.arange(FRAME_COUNT, dtype=np.int32), 2)
        actor_ids = np.repeat(np.arange(2, dtype=np.int32), FRAME_COUNT)
        boxes = np.array([[0, 0, 50, 90], [90, 10, 130, 80]], np.float32)[actor_ids]
        tracks = Tracks(
            actor_ids, frames, boxes, np.ones(len(frames), "f4"), frames / FPS, (frames + 1) / FPS,
            0 * frames,
        )  # fmt: skip
        is_start = (frames % STRIDE == 0) & (frames + 2 * STRIDE <= FRAME_COUNT)
        starts, stops = frames[is_start], frames[is_start] + 2 * STRIDE
        is_acting = (actor_ids[is_start] == 1) & (abs((starts + STRIDE) / FPS - 3) <= 1)
        results = [VideoResult(VideoRecord("old.mp4", labels=config.card.labels), None, [])]
        for index in range(16):
            vectors = random.normal(0, 0.1, (len(starts), embedding_size))
            vectors[:, :2] = 1
            if index < 10:
                vectors[is_acting, -APPEARANCE_WIDTH:] += 1.5 * action_directions[index // 5]
                vectors[is_acting, 10 + index // 5] += 1
            record = VideoRecord(
                f"v{index}.mp4", str(directory.parent / f"videos/v{index}.mp4"), frames=FRAME_COUNT,
                fps=FPS, width=160, height=96, labels=config.card.labels, fingerprint=f"f{index}",
            )  # fmt: skip
            embeddings = Embeddings(
                actor_ids[is_start], starts, stops, starts / FPS, stops / FPS, vectors.astype("f2")
            )
            record = replace(record, tracks_key=config.compute_tracks_key(record))
            results.append(VideoResult(record, None, [], tracks, embeddings))
        with Store.open_for_writing(directory) as store:
            config.save_settings(store)
            store.commit_results(results)
        return Collection.select_records(Store(directory))

    return write_store


@pytest.fixture(scope="session")
def collection(write_collection, descriptor_model, tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("collection") / "store", descriptor_model)
