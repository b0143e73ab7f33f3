"""Measure search and finetune on real clips, and their speed on synthetic stores.

python benchmarks/retrieval.py accuracy DATA CACHE...
python benchmarks/retrieval.py speed DATA CACHE...

CACHE is a directory from benchmarks/everyday/video_features.py, whose clips make the mixed store.
`features` adds this benchmark's own clips to the last CACHE. The labels and queries below were
fixed before any result was seen, and no setting was chosen on their clips.
"""

import argparse
import csv
import os
import pickle
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).with_name("everyday")))
import video_features

from tubeflow.networks.loading.model_loader import load_model
from tubeflow.networks.training.few_shot_training import FeatureSpace
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord, VideoResult
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.inference.action_scoring import score_tracks
from tubeflow.tasks.inference.linking import link_detections
from tubeflow.tasks.retrieval.collection import Collection
from tubeflow.tasks.retrieval.examples import Example, find_candidates
from tubeflow.tasks.retrieval.finetuning import finetune_model
from tubeflow.tasks.retrieval.similarity_search import find_matches, load_text_scorers

#: For each few-shot task, its labels' descriptions.
TASKS = {
    "hmdb51": {
        "pour": "pouring a liquid", "throw": "throwing", "shoot_gun": "shooting a gun",
        "push": "pushing", "ride_horse": "riding a horse", "climb": "climbing",
    },
    "airtlab": {
        "greet": "greeting", "handgestures": "making hand gestures", "kick": "kicking someone",
        "push": "pushing someone", "slap": "slapping someone", "club": "hitting with a club",
    },
}  # fmt: skip
#: Short actions inside uncut UCF101-24 videos.
SHORT_ACTIONS = {
    "Basketball": "shooting a basketball", "CricketBowling": "bowling a cricket ball",
    "Diving": "diving into a pool", "GolfSwing": "swinging a golf club",
}  # fmt: skip
QUERIES = {
    **{f"hmdb51/{label}": text for label, text in TASKS["hmdb51"].items()},
    "hmdb51/smoke": "smoking a cigarette",
    **{f"airtlab/{label}": TASKS["airtlab"][label] for label in ("greet", "kick", "push", "slap")},
    **{f"ucf101/{label}": text for label, text in SHORT_ACTIONS.items()},
}
EXTRA_HMDB_CLIP_COUNT = 15
EXTRA_AIRTLAB_TAKES = (2, 12, 22, 39, 40, 48, 58, 62, 74, 79, 99, 112, 115)
#: UCF101's groups up to this one are test videos.
LAST_TEST_GROUP = 7
REVIEW_COUNT = 20


@dataclass(frozen=True, eq=False)
class CachedClip:
    """A clip's tables. Clips of one `group` come from the same take or film."""

    name: str
    labels: frozenset[str]
    group: str
    tracks: Tracks
    embeddings: Embeddings
    info: VideoInfo
    cpu_s: float

    @property
    def duration_s(self) -> float:
        return self.info.frame_count / self.info.fps


def compute_extra_features(data: Path, caches: list[Path], model: str) -> None:
    video_features.HMDB_CLIP_COUNTS = dict.fromkeys(TASKS["hmdb51"], EXTRA_HMDB_CLIP_COUNT)
    clips = [("hmdb51", clip) for clip in video_features.list_hmdb51(data)]
    for take in EXTRA_AIRTLAB_TAKES:
        if (path := data / f"airtlab/violent/cam1/{take}.mp4").exists():
            clips.append(("airtlab", video_features.Clip(f"violent/{take}", path, "", 0, 5)))
    for label in SHORT_ACTIONS:
        for path in sorted((data / "ucf101/UCF-101" / label).glob("*_g0[1-7]_c01.avi")):
            clips.append(("ucf101", video_features.Clip(f"{label}/{path.stem}", path, "")))
    for source, clip in clips:
        paths = [video_features.get_cache_path(cache, source, clip) for cache in caches]
        if not any(path.exists() for path in paths):
            video_features.cache_features(clip, paths[-1], model)


def read_clips(data: Path, caches: list[Path]) -> list[CachedClip]:
    airtlab_labels = {}
    for kind in "violent", "non-violent":
        with (data / f"airtlab/{kind.replace('-', '')}-action-classes.csv").open() as file:
            for name, labels in list(csv.reader(file, delimiter=";"))[1:]:
                airtlab_labels[f"airtlab/{kind}/{Path(name).stem}"] = labels.split(",")
    clips = {}
    for cache in caches:
        for source in "hmdb51", "airtlab", "ucf101", "urfall", "kth", "fights", "caviar":
            for path in sorted((cache / source).rglob("*.pickle")):
                name = path.relative_to(cache).with_suffix("").as_posix()
                labels, group = airtlab_labels.get(name, [path.parent.name]), name
                if source == "hmdb51":
                    group = video_features.get_hmdb_source(path.stem, labels[0])
                fields = pickle.loads(path.read_bytes())
                clips[name] = CachedClip(
                    name, frozenset(f"{source}/{label}" for label in labels), group,
                    *(fields[key] for key in ("tracks", "embeddings", "info", "cpu_s")),
                )  # fmt: skip
    return list(clips.values())


def write_store(directory: Path, clips: list[CachedClip], model: str) -> Collection:
    """Write the clips' tracks and embeddings, as those of videos whose files are offline."""
    config = RunConfig.load_for_model(model, [])
    with Store.open_for_writing(directory) as store:
        config.save_settings(store)
        for start in range(0, len(clips), 200):
            results = []
            for clip in clips[start : start + 200]:
                record = VideoRecord(
                    clip.name, f"/offline/{clip.name}", frames=clip.info.frame_count,
                    fps=clip.info.fps, width=clip.info.width, height=clip.info.height,
                    fingerprint=clip.name, labels=config.card.labels,
                )  # fmt: skip
                record = replace(record, tracks_key=config.compute_tracks_key(record))
                results.append(VideoResult(record, None, [], clip.tracks, clip.embeddings))
            store.commit_results(results)
    return Collection.select_records(Store(directory))


def find_tubes(config: RunConfig, clip: CachedClip, labels: list[str]) -> list[tuple[float, str]]:
    """Return the score and label of each tube of `labels`, best first."""
    components = load_model(config.model)
    detections = score_tracks(
        clip.tracks, clip.embeddings, components, config.labels, config.settings.people
    )
    tubes = link_detections(detections, clip.info.fps, config.settings.link)
    named_tubes = [(tube.score, config.labels.all_labels[tube.label]) for tube in tubes]
    return sorted((tube for tube in named_tubes if tube[1] in labels), reverse=True)


def score_clips(collection: Collection, scorers: list) -> dict[str, np.ndarray]:
    """Return each clip's best search score under each scorer."""
    scores = defaultdict(lambda: np.zeros(len(scorers)))
    for index, scorer in enumerate(scorers):
        for match in reversed(find_matches(collection, scorer, 100_000)):
            scores[match.video][index] = match.score
    return scores


def draw_examples(
    clips: list[CachedClip], labels: list[str], count: int, seed: int
) -> dict[str, list[CachedClip]] | None:
    """Draw `count` clips of each label, those with the fewest other actions first."""
    random, examples = np.random.default_rng(seed), {}
    for label in labels:
        pool = [x for x in clips if label in x.labels and len(x.embeddings)]
        pool = sorted((pool[x] for x in random.permutation(len(pool))), key=lambda x: len(x.labels))
        examples[label] = pool[:count]
        if len(pool) <= count:
            return None
    return examples


class FewShotTask:
    """Six labels of one data set, within the mixed store."""

    def __init__(self, source: str, collection: Collection, clips: list[CachedClip]) -> None:
        self.collection, self.other_clips = collection, [x for x in clips if source not in x.name]
        self.texts = {f"{source}/{label}": text for label, text in TASKS[source].items()}
        self.clips = [clip for clip in clips if clip.labels & self.texts.keys()]

    def select_test_clips(self, used_clips: list[CachedClip]) -> list[CachedClip]:
        used_groups = {clip.group for clip in used_clips}
        return [clip for clip in self.clips if clip.group not in used_groups]

    def build_examples(self, drawn: dict[str, list[CachedClip]]) -> list[Example]:
        return [
            Example(clip.name, 0, clip.duration_s, self.texts[label], clip.name)
            for label, clips in drawn.items()
            for clip in clips
        ]

    def measure_scorers(self, scorers: list, test_clips: list[CachedClip]) -> float:
        """Return how often the search with the highest score is that of a clip's label."""
        scores, labels = score_clips(self.collection, scorers), list(self.texts)
        return np.mean([
            scores[x.name].any() and labels[scores[x.name].argmax()] in x.labels for x in test_clips
        ])  # fmt: skip

    def measure_one_example(self, drawn: dict[str, list[CachedClip]]) -> float:
        """Measure `search --like`, because finetune needs three examples."""
        background, scorers = self.collection.sample_windows().features, []
        for example in self.build_examples(drawn):
            person = find_candidates(self.collection, [example])[0]
            weights, bias = FeatureSpace(background, person.features[None]).fit_similarity()
            scorers.append(lambda x, w=weights, b=bias: self.collection.compute_features(x) @ w + b)
        used_clips = [clip for clips in drawn.values() for clip in clips]
        return self.measure_scorers(scorers, self.select_test_clips(used_clips))

    def finetune(self, examples: list[Example], directory: Path) -> RunConfig:
        finetune_model(self.collection, examples, directory, replace=True)
        return RunConfig.load_for_model(directory, [])

    def measure_tubes(self, config: RunConfig, test_clips: list[CachedClip]) -> list[float]:
        """Return how often the best added tube is right, and how often the best frame is."""
        labels, texts = list(self.texts), list(self.texts.values())
        outcomes = []
        for clip in test_clips:
            tubes = find_tubes(config, clip, texts)
            scores = score_tracks(
                clip.tracks, clip.embeddings, load_model(config.model), config.labels,
                config.settings.people,
            ).scores[:, -len(labels) :]  # fmt: skip
            outcomes.append([
                bool(tubes) and labels[texts.index(tubes[0][1])] in clip.labels,
                bool(len(scores)) and labels[scores.max(0).argmax()] in clip.labels,
            ])  # fmt: skip
        return np.mean(outcomes, 0).tolist()

    def review_results(self, config: RunConfig, clips: list[CachedClip]) -> list[Example]:
        """Answer the tubes whose scores are nearest to 0.5 from the data set's labels."""
        labels = dict(zip(self.texts.values(), self.texts, strict=True))
        rows = []
        for clip in clips:
            detections = score_tracks(
                clip.tracks, clip.embeddings, load_model(config.model), config.labels,
                config.settings.people,
            )  # fmt: skip
            for tube in link_detections(detections, clip.info.fps, config.settings.link):
                if (text := config.labels.all_labels[tube.label]) in labels:
                    times_s = np.divide((tube.start_frame, tube.stop_frame), clip.info.fps)
                    is_accepted = labels[text] in clip.labels
                    example = Example(clip.name, *times_s, text, "", tube.actor_id, is_accepted)
                    rows.append((abs(tube.score - 0.5), example))
        return [example for _, example in sorted(rows, key=lambda row: row[0])[:REVIEW_COUNT]]

    def report_results(self, directory: Path, draw_count: int) -> None:
        counts = [sum(label in clip.labels for clip in self.clips) for label in self.texts]
        print(f"{len(self.clips)} clips: {dict(zip(self.texts, counts, strict=True))}")
        scorers = load_text_scorers(list(self.texts.values()))
        results = defaultdict(list, text=[[self.measure_scorers(scorers, self.clips)]])
        for count in 1, 3, 10, 30:
            for seed in range(draw_count):
                if not (drawn := draw_examples(self.clips, list(self.texts), count, seed)):
                    break
                if count == 1:
                    results["1 example"].append([self.measure_one_example(drawn)])
                    continue
                examples = self.build_examples(drawn)
                test_clips = self.select_test_clips([x for row in drawn.values() for x in row])
                config = self.finetune(examples, directory)
                row = [*self.measure_tubes(config, test_clips), len(test_clips)]
                results[f"{count} examples (tube, frame, test clips)"].append(row)
                if count == 3:
                    self._measure_review(config, examples, test_clips, seed, results)
        for name, rows in results.items():
            print(f"  {name}: {np.mean(rows, 0).round(2)} +- {np.std(rows, 0).round(2)}")

    def _measure_review(
        self, config: RunConfig, examples: list[Example], clips: list[CachedClip], seed: int,
        results: dict[str, list],
    ) -> None:  # fmt: skip
        footage = [x for x in self.other_clips if x.name.startswith(("urfall", "kth", "caviar"))]
        hours = sum(clip.duration_s for clip in footage) / 3600
        texts = list(self.texts.values())
        scores = np.array([x[0] for clip in footage for x in find_tubes(config, clip, texts)])
        results["false tubes an hour and label (all, from 0.5, minutes)"].append(
            [*np.divide([len(scores), (scores >= 0.5).sum()], hours * len(texts)), 60 * hours]
        )
        groups = np.random.default_rng(seed).permutation(sorted({clip.group for clip in clips}))
        pool = [clip for clip in clips if clip.group in groups[::2]]
        test_clips = [clip for clip in clips if clip not in pool]
        before, decisions = (
            self.measure_tubes(config, test_clips),
            self.review_results(config, pool),
        )
        config = self.finetune(examples + decisions, config.card.directory)
        results["review (tube, frame before; tube, frame after; decisions; test clips)"].append(
            [*before, *self.measure_tubes(config, test_clips), len(decisions), len(test_clips)]
        )


def measure_text_search(collection: Collection, clips: list[CachedClip], data: Path) -> None:
    labels = {clip.name: clip.labels for clip in clips}
    scorers = dict(zip(QUERIES, load_text_scorers(list(QUERIES.values())), strict=True))
    precisions = {}
    for label, scorer in scorers.items():
        matches = find_matches(collection, scorer, 5)
        precisions[label] = np.mean([label in labels[match.video] for match in matches])
        clip_count = sum(label in clip.labels for clip in clips)
        print(f"  {QUERIES[label]}: {precisions[label]:.0%} ({clip_count} clips)")
    print(f"Precision at 5 in {len(clips)} clips: {np.mean([*precisions.values()]):.0%}")
    ious = []
    for example in load_dataset("ucf101", data / "ucf101").test:
        if record := collection.records.get(name := f"ucf101/{example.source.video}"):
            video = replace(collection, records={name: record})
            matches = find_matches(video, scorers[min(labels[name])], 1)
            best_range = (matches[0].start_frame, matches[0].stop_frame) if matches else (0, 0)
            true_ranges = [(tube.start_frame, tube.stop_frame) for tube in example.tubes]
            ious.append([
                max(compute_temporal_iou(bounds, true_range) for true_range in true_ranges)
                for bounds in (best_range, (0, record.frames))
            ])  # fmt: skip
    best, whole = np.mean(np.array(ious) >= 0.5, 0)
    print(f"Temporal IoU 0.5 in {len(ious)} videos: {best:.0%}; the whole video has {whole:.0%}")


def compute_temporal_iou(a: tuple[int, int], b: tuple[int, int]) -> float:
    return max(min(a[1], b[1]) - max(a[0], b[0]), 0) / (max(a[1], b[1]) - min(a[0], b[0]))


def measure_accuracy(clips: list[CachedClip], directory: Path, args: argparse.Namespace) -> None:
    clips = [
        x for x in clips if "ucf101" not in x.name or int(x.name[-6:-4]) <= LAST_TEST_GROUP
    ]  # fmt: skip
    collection = write_store(directory / "store", clips, args.model)
    measure_text_search(collection, clips, args.data)
    for source in TASKS:
        FewShotTask(source, collection, clips).report_results(directory / "model", args.draws)


def time_command(*arguments: object) -> str:
    """Run a command, and format its wall time, CPU time and peak memory."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "tubeflow", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    peak_bytes, monitor = 0, psutil.Process(process.pid)
    while not (outcome := os.wait4(process.pid, os.WNOHANG))[0]:
        peak_bytes = max(peak_bytes, monitor.memory_info().rss)
        time.sleep(0.02)
    assert outcome[1] == 0, command
    cpu_s, wall_s = outcome[2].ru_utime + outcome[2].ru_stime, time.perf_counter() - start_time
    return f"{wall_s:.1f} s, {cpu_s:.1f} CPU s, {peak_bytes / 1e6:.0f} MB"


def repeat_clips(clips: list[CachedClip], count: int) -> list[CachedClip]:
    return [
        replace(clips[index % len(clips)], name=f"{index}/{clips[index % len(clips)].name}")
        for index in range(count)
    ]


def measure_speed(clips: list[CachedClip], directory: Path, args: argparse.Namespace) -> None:
    mean_duration_s = np.mean([clip.duration_s for clip in clips])
    hour = repeat_clips(clips, round(3600 / mean_duration_s))
    collection = write_store(directory / "hour", hour, args.model)
    task = FewShotTask("hmdb51", collection, hour[: len(clips)])
    with (directory / "examples.csv").open("w") as file:
        file.write("video,start_s,stop_s,label\n")
        for x in task.build_examples(draw_examples(task.clips, list(task.texts), 3, 0)):
            file.write(f"{x.video},{x.start_s},{x.stop_s:.2f},{x.label}\n")
    store_option, model = ("--store", directory / "hour"), directory / "model"
    print("finetune:", time_command("finetune", file.name, "--out", model, *store_option))
    print(f"A first run on {len(hour)} clips of one hour: {sum(x.cpu_s for x in hour):.0f} CPU s")
    print("Relabelling:", time_command("reprocess", "--model", model, "--replace", *store_option))

    # One long video of all clips' people, without their `tracks`, which search never reads.
    tables = [clip.embeddings for clip in clips if len(clip.embeddings)]
    tables = [replace(x, actor_ids=x.actor_ids + 1000 * i) for i, x in enumerate(tables)]
    embeddings = Embeddings(
        *map(np.concatenate, zip(*(vars(x).values() for x in tables), strict=True))
    )
    video = replace(clips[0], embeddings=embeddings)
    (scorer,) = load_text_scorers(["riding a horse"])
    for window_count in args.windows:
        with TemporaryDirectory(dir=directory) as name:
            videos = repeat_clips([video], -(-window_count // len(embeddings)))
            for start in range(0, len(videos), 4):
                collection = write_store(Path(name), videos[start : start + 4], args.model)
            start_time, start_cpu_s = time.perf_counter(), time.process_time()
            find_matches(collection, scorer, 20)
            wall_s, cpu_s = time.perf_counter() - start_time, time.process_time() - start_cpu_s
            print(f"{len(videos) * len(embeddings):,} windows: {wall_s:.2f} s, {cpu_s:.2f} CPU s")
            print("  The command:", time_command("search", "riding a horse", "--store", name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["features", "accuracy", "speed"])
    parser.add_argument("data", type=Path)
    parser.add_argument("caches", type=Path, nargs="+")
    parser.add_argument("--model", default="everyday")
    parser.add_argument("--draws", type=int, default=5, help="Random draws of the examples.")
    parser.add_argument("--windows", type=int, nargs="*", default=[250_000, 1_000_000])
    args = parser.parse_args()
    if args.action == "features":
        compute_extra_features(args.data, args.caches, args.model)
        return
    with TemporaryDirectory() as directory:
        measure = measure_accuracy if args.action == "accuracy" else measure_speed
        measure(read_clips(args.data, args.caches), Path(directory), args)


if __name__ == "__main__":
    main()
