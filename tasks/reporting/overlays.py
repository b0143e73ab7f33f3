"""Boxes, labels, optical flow and part maps, drawn on frames."""

import colorsys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ojla import Tube
from tubeflow.networks.segmentation.body_parts import PART_COLOURS
from tubeflow.storage.filesystem import Url
from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import CueReader, download_cues, find_newest_cue, open_cue
from tubeflow.storage.store.schemas import VideoRecord, compute_frame_times
from tubeflow.storage.video import Size

type Colour = tuple[int, int, int]

CUE_KINDS = ("flow", "parts")
#: The flow magnitude, in working pixels per frame, that is drawn with full saturation.
SATURATION_MAGNITUDE = 4.0
MAX_LABELS_PER_BOX = 2


@dataclass(frozen=True)
class BoxOverlay:
    """A box (x1, y1, x2, y2) in source pixels, with caption lines for its top edge."""

    box: tuple[float, ...]
    captions: tuple[str, ...]
    colour: Colour


def get_label_colour(label: int) -> Colour:
    """Return a light RGB colour. Golden-ratio hue steps separate adjacent label indices."""
    red, green, blue = colorsys.hls_to_rgb((0.14 + 0.618034 * label) % 1, 0.73, 0.9)
    return round(255 * red), round(255 * green), round(255 * blue)


def select_top_tubes(tubes: Sequence[Tube], min_score: float | None = None) -> list[Tube]:
    """Return the tubes that reach `min_score` (default: half the top score), highest first."""
    ranked_tubes = sorted(tubes, key=lambda tube: -tube.score)
    if min_score is None:
        min_score = ranked_tubes[0].score / 2 if ranked_tubes else 0.0
    return [tube for tube in ranked_tubes if tube.score >= min_score]


def build_box_overlays(
    frame_index: int, tubes: Iterable[Tube], labels: Sequence[str]
) -> list[BoxOverlay]:
    """Return one overlay for each distinct box on a frame, captioned with its first tubes."""
    tubes_by_box = defaultdict(list)
    for tube in tubes:
        if tube.start_frame <= frame_index < tube.stop_frame:
            tubes_by_box[tuple(tube.boxes[frame_index - tube.start_frame].tolist())].append(tube)
    return [
        BoxOverlay(
            box,
            tuple(f"{labels[tube.label]} {tube.score:.2f}" for tube in group[:MAX_LABELS_PER_BOX]),
            get_label_colour(group[0].label),
        )
        for box, group in tubes_by_box.items()
    ]


def draw_boxes(
    rgb: NDArray[np.uint8], overlays: Sequence[BoxOverlay], source_size: Size
) -> Image.Image:
    """Draw boxes on a copy of a frame.

    Args:
        rgb: The frame, (H, W, 3), at any scale.
        overlays: The boxes. The first is drawn on top.
        source_size: The (width, height) that the box coordinates refer to.
    """
    image = Image.fromarray(rgb)
    canvas = ImageDraw.Draw(image)
    scale = np.tile(np.divide(image.size, source_size), 2)
    line_width, font_size = max(2, image.height // 240), max(12, image.height // 30)
    for overlay in reversed(overlays):
        corners = np.sort((scale * overlay.box).reshape(2, 2), axis=0)
        left, top, right, bottom = np.clip(corners, 0, np.subtract(image.size, 1)).ravel().tolist()
        canvas.rectangle((left, top, right, bottom), None, overlay.colour, line_width)
        captions = [draw_caption(text, overlay.colour, font_size) for text in overlay.captions]
        y = max(round(top) - sum(caption.height for caption in captions), 0)
        for caption in captions:
            image.paste(caption, (max(min(round(left), image.width - caption.width), 0), y))
            y += caption.height
    return image


@lru_cache(maxsize=1024)
def draw_caption(text: str, background: Colour, font_size: int) -> Image.Image:
    """Draw one line of black text; `font_size` is in pixels. The cached image is shared."""
    font = _load_font(font_size)
    text = " ".join(text.split())
    caption = Image.new("RGB", (round(font.getlength(text)) + 6, font_size + 4), background)
    ImageDraw.Draw(caption).text((3, caption.height / 2), text, "black", font, anchor="lm")
    return caption


def draw_flow(quantized_flow: NDArray[np.uint8], scale: float, size: Size) -> Image.Image:
    """Draw optical flow with direction as hue and magnitude as saturation.

    Args:
        quantized_flow: (H, W, 2), stored as scale x flow + 128.
        scale: Quantization levels per pixel of flow.
        size: The (width, height) of the result.
    """
    palette_indices = np.ascontiguousarray(quantized_flow).view(">u2")[..., 0]
    colours = _build_flow_palette(scale).take(palette_indices, axis=0)
    return Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR)


def draw_part_map(part_map: NDArray[np.uint8], rgb: NDArray[np.uint8]) -> Image.Image:
    """Blend a part map (h, w) in colour with a frame (H, W, 3), at the frame's size."""
    frame = Image.fromarray(rgb)
    colours = Image.fromarray(part_map).resize(frame.size, Image.Resampling.NEAREST)
    colours.putpalette(PART_COLOURS.tobytes())
    return Image.blend(frame, colours.convert("RGB"), 0.65)


@contextmanager
def open_cached_cues(
    store: Store, record: VideoRecord, kinds: Iterable[str] = CUE_KINDS
) -> Iterator[dict[str, CueReader]]:
    """Open a video's newest cue of each kind, omitting those that are absent, corrupt or empty."""
    if kinds and isinstance(store.root, Url):
        download_cues(store.root, record.fingerprint, store.cues_directory)
    with ExitStack() as stack:
        readers = {
            kind: stack.enter_context(reader)
            for kind in kinds
            if (reader := open_cue(find_newest_cue(store.cues_directory, record.fingerprint, kind)))
            is not None
        }
        yield {kind: reader for kind, reader in readers.items() if len(reader)}


def draw_cues(
    frame_index: int, rgb: NDArray[np.uint8], cues: dict[str, CueReader]
) -> list[Image.Image]:
    """Draw each cue of one frame, at the size of the frame `rgb` (H, W, 3)."""
    size = rgb.shape[1], rgb.shape[0]
    return [
        draw_flow(reader.read_at_frame(frame_index), reader.attributes["scale"], size)
        if kind == "flow"
        else draw_part_map(reader.read_at_frame(frame_index), rgb)
        for kind, reader in cues.items()
    ]


def scale_size(size: Size, long_side: int) -> Size:
    """Scale a (width, height) so that its longer side is `long_side` pixels."""
    width, height = (max(round(side * long_side / max(size)), 1) for side in size)
    return width, height


def read_start_times(
    store: Store, record: VideoRecord, frame_indices: Sequence[int]
) -> dict[int, float]:
    """Map frames of a stored video to their start times in seconds, for seeking."""
    times = compute_frame_times(np.array(frame_indices), store.read_detections(record), record.fps)
    return dict(zip(frame_indices, times.tolist(), strict=True))


@cache
def _build_flow_palette(scale: float) -> NDArray[np.uint8]:
    """Return the RGB colour of every pair of quantized flow values, (65536, 3)."""
    flow_x, flow_y = (np.mgrid[:256, :256] - 128) / scale
    hue = np.arctan2(flow_y, flow_x) / (2 * np.pi) % 1
    saturation = np.minimum(np.hypot(flow_x, flow_y) / SATURATION_MAGNITUDE, 1)
    channels = [
        Image.fromarray((255 * channel).astype(np.uint8))
        for channel in (hue, saturation, np.ones_like(hue))
    ]
    return np.asarray(Image.merge("HSV", channels).convert("RGB")).reshape(-1, 3)


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Prefer a system font: Pillow's default font has no accented characters."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
