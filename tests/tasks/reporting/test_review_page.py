from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ojla import Tube
from tubeflow.errors import ConfigurationError
from tubeflow.storage.formats.parsers import read_rows
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoResult
from tubeflow.storage.store.video_discovery import identify_video
from tubeflow.storage.video import read_frames
from tubeflow.tasks.reporting.review_page import write_review_page
from tubeflow.tasks.reporting.review_results import select_tube_results


@pytest.fixture
def page(browser):
    """A page that must log no error and request nothing but local files."""
    context, errors = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or errors.append(r.url))
    yield page
    context.close()
    assert errors == []


def write_review(store, labels=(), limit=100):
    return write_review_page(store, select_tube_results(store, labels, limit, False))


def test_decisions_survive_a_reload_and_download_as_examples(store, page, tmp_path):
    first_label, second_label, _ = store.records["-a/clip.mp4"].labels
    page.goto(write_review(store).as_uri())
    page.locator("#order").select_option("video")
    page.locator(".result", has_text="clip.mp4").first.click()
    page.wait_for_function("() => clip.readyState >= 2 && clip.videoWidth == 160")
    page.evaluate("clip.pause(); clip.currentTime = 0.4")
    for key in "oarl":
        page.keyboard.press(key)
    page.keyboard.type("<b>a</b>\n")
    page.keyboard.press("a")
    page.keyboard.press("k")
    page.keyboard.press("u")
    page.reload()
    assert page.inner_text("#progress") == "6 of 6 shown · 2 accepted · 1 rejected"
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "review.csv")
    table = read_rows(tmp_path / "review.csv").table
    assert table.to_numpy().tolist() == [
        ["-a/clip.mp4", "0.12", "0.4", first_label, "0", "true"],
        ["-a/clip.mp4", "0.4", "0.8", second_label, "1", "false"],
        ["-a/clip.mp4", "1.12", "1.2", 'café, "au lait"', "1", "false"],
        ["-a/clip.mp4", "1.12", "1.2", "<b>a</b>", "1", "true"],
    ]
    assert [*table.columns] == ["video", "start_s", "stop_s", "label", "actor_id", "accepted"]
    assert page.locator("#results :is(b, img, script), #timelines :is(b, img, script)").count() == 0
    assert "<img src=x onerror=alert(1)>.avi" in page.text_content("#timelines")
    assert page.title() == "Review · tubeflow"


@pytest.mark.parametrize("width", [1280, 360])
def test_page_filters_and_sorts_without_overflow(store, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(write_review(store).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.locator("#order").select_option("uncertain")
    assert page.locator(".result span").first.text_content().strip() == "0.60"
    page.locator("#min-score").fill("0.5")
    page.keyboard.press("Enter")
    assert page.locator(".result").count() == page.locator(".timeline i").count() == 4
    page.locator("#label-filter").select_option("=1+1")
    assert page.locator(".result").count() == 2


def test_clip_shows_the_best_part_of_a_long_tube(store, make_video, read_frame_number):
    record = store.records["-a/clip.mp4"]
    make_video(Path(record.path), frame_count=400)
    record = replace(identify_video(record.source, record), frames=400)
    scores = np.where(np.arange(350) >= 150, 0.9, 0.2)
    tube = Tube(0, 0.95, 10, np.tile([10, 70, 40, 90], (350, 1)), scores)
    with Store.open_for_writing(store.root) as writable_store:
        writable_store.commit_results([VideoResult(record, None, [tube])])
    (clip_path,) = write_review(Store(store.root), limit=1).parent.glob("*/*.mp4")
    numbers = [read_frame_number(frame.to_rgb()) for frame in read_frames(clip_path)]
    assert numbers == list(range(160 - 25, 360 + 25))


def test_review_reuses_clips_and_survives_offline_videos(store, page):
    directory = write_review(store, ["=1+1"]).parent / "review-clips"
    write_times = {path: path.stat().st_mtime_ns for path in directory.iterdir()}
    (directory / "mine.mp4").touch()
    Path(store.records["-a/clip.mp4"].path).unlink()
    page.goto(write_review(store).as_uri())
    assert [path.stat().st_mtime_ns for path in write_times] == [*write_times.values()] != []
    page.locator(".result", has_text="clip.mp4").last.click()
    assert "cannot be read" in page.inner_text("#clip-error")
    write_review(store, limit=1)
    assert len(list(directory.iterdir())) == 2 and (directory / "mine.mp4").exists()


def test_select_tube_results_applies_order_and_validates(store):
    assert [x.tube.score for x in select_tube_results(store, (), 2, True)] == [0.6, 0.6]
    assert [x.tube.score for x in select_tube_results(store, (), 2, False)] == [0.9, 0.9]
    with pytest.raises(ConfigurationError, match="no label 'other'"):
        select_tube_results(store, ["other"], 2, False)
    with pytest.raises(ConfigurationError, match="--limit"):
        select_tube_results(store, (), 10**6, False)
