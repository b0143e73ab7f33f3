from dataclasses import replace

import jinja2
import pytest

import ojla
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.store import Store
from tubeflow.storage.video import Source
from tubeflow.tasks.reporting.html_report import EvaluationResult, write_report
from tubeflow.tasks.reporting.templating import render_template
from tubeflow.tasks.reporting.video_rendering import render_videos


@pytest.fixture
def open_page(browser):
    """Open a page, and assert that it logs no error and requests no other resource."""
    page, errors = browser.new_page(), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda r: r.is_navigation_request() or errors.append(r.url))

    def load_page(path, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        return page

    yield load_page
    page.close()
    assert errors == []


def write_store_report(store, result=None):
    return write_report(
        store.create_report_directory("../a report"), store, list(store.records.values()),
        title="<i>T</i>", settings={"link": {"gate": 3}}, stage_seconds={"flow": 2.0},
        evaluation_result=result,
    )  # fmt: skip


def evaluate_store(store, copy_count=0, missing_count=0):
    """Give each video a correct tube, a mislabelled tube and a tube without ground truth."""
    records = [record for record in store.records.values() if record.status == "done"]
    predictions = store.read_tubes(records)
    correct_tube, mislabelled_tube, _ = tubes = predictions[records[0].video]
    sources = [record.source for record in records]
    sources += [Source(f"copy {n:04}", store.root / "absent") for n in range(copy_count)]
    examples = [
        Example(s, 0, lambda: [correct_tube, replace(mislabelled_tube, label=2)]) for s in sources
    ]
    predictions = {source.video: tubes for source in sources}
    evaluation = ojla.evaluate({e.source.video: e.tubes for e in examples}, predictions)
    dataset = Dataset("ucf101", records[0].labels, [], examples)
    return EvaluationResult(dataset, examples, predictions, evaluation, 1, "m", missing_count)


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("is_evaluation", [False, True])
def test_report_escapes_names_and_labels(store, open_page, width, is_evaluation):
    page = open_page(
        write_store_report(store, evaluate_store(store) if is_evaluation else None), width
    )
    assert page.title() == "<i>T</i> · tubeflow"
    for text in ("<img src=x onerror=alert(1)>.avi", "<script>document", "cut <b>off", "link.gate"):
        assert text in page.inner_text("body")
    assert page.locator("img").count() == 4


def test_evaluation_report_shows_metrics_and_confusion_matrix(store, open_page):
    page = open_page(write_store_report(store, evaluate_store(store)))
    assert page.locator(".tiles b").all_inner_texts() == ["50.0", "50.0", "50.0", "100.0"]
    rows = page.locator(".matrix tr:has(th:first-child)").all()
    assert [row.locator("td").all_inner_texts() for row in rows] == [
        ["2", "", "", ""],
        ["", "2", "", ""],
    ]
    assert page.locator("#false-positives .error-cause").all_inner_texts() == ["class", "class"]
    assert page.locator(".published").count() == 5


def test_subset_report_omits_published_metrics(store, open_page):
    page = open_page(write_store_report(store, evaluate_store(store, missing_count=7)))
    assert "7 of 9 test videos are missing" in page.inner_text("header")
    assert page.locator(".published").count() == 0


def test_timelines_are_paginated_and_filtered(store, open_page):
    path = write_store_report(store, evaluate_store(store, copy_count=998))
    page = open_page(path)
    assert path.stat().st_size < 2e6
    assert page.inner_text("#count") == "25 of 1000 shown"
    page.click("#more")
    assert page.locator(".video:visible").count() == 75
    page.fill("#filter", "COPY 099")
    assert page.locator(".video:visible").count() == 8


def test_report_renders_without_tubes(store, tmp_path, open_page):
    result = evaluate_store(store)
    ground_truth = {example.source.video: example.tubes for example in result.examples}
    with Store.open_for_writing(tmp_path / "empty_store") as empty_store:
        assert "0\ntubes" in open_page(write_store_report(empty_store)).inner_text(".tiles")
        page = open_page(
            write_store_report(
                empty_store,
                replace(result, predictions={}, evaluation=ojla.evaluate(ground_truth, {})),
            )
        )
    assert page.locator(".tiles b").first.inner_text() == "0.0"


def test_rendered_video_plays_in_browser(store, browser):
    (path,) = render_videos(store, videos=["-a/clip.mp4"], cues=["flow"])
    path.with_name("player.html").write_text(f'<video src="{path.name}" autoplay muted></video>')
    page = browser.new_page()
    page.goto(path.with_name("player.html").as_uri())
    page.wait_for_function("document.querySelector('video').ended")
    video = "(v => [v.videoWidth, v.duration])(document.querySelector('video'))"
    assert page.evaluate(video) == [320, pytest.approx(1.2, abs=0.01)]


def test_report_lists_label_groups_that_have_classes(store, open_page):
    groups = {
        "trained": {"classes": []},
        "text_scored": {"classes": ["a"], "video_map": {"0.5": 7}},
    }
    result = replace(evaluate_store(store), label_group_metrics=groups)
    table = open_page(write_store_report(store, result)).inner_text("#headline")
    assert "Classes scored from text" in table
    assert "7.0" in table
    assert "Trained classes" not in table


def test_render_template_raises_for_undefined_name():
    with pytest.raises(jinja2.UndefinedError, match="name"):
        render_template("losses.svg", {"curves": [{"min_loss": 0, "max_loss": 1}]})
