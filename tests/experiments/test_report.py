import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
from click.testing import CliRunner

import fastnn
from fastnn.cli import cli
from fastnn.experiments import charts
from fastnn.experiments.runs import Run

MARKUP = '<b id="x">&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def pictures(self):
        images = (attributes for tag, attributes in self.tags if tag == "img")
        return {image["alt"]: base64.b64decode(image["src"].partition(",")[2]) for image in images}


def report(*arguments):
    return CliRunner().invoke(cli, ["report", *map(str, arguments)])


def words(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_a_real_run_leaves_a_whole_report_that_needs_nothing_else(tmp_path):
    config = {"device": "cpu", "model": {"layers": ["flatten", "linear"]}, "data": "digits", "train": {"steps": 20}}
    result = fastnn.train(config, out=tmp_path / "run")
    page = Page(tmp_path / "run/report.html")
    pictures = page.pictures()
    wanted = {"Loss", "Validation", "Learning rate", "Throughput, samples a second", "Confusion matrix"}
    assert wanted <= pictures.keys()
    assert sum(picture.startswith(b"\x89PNG") for picture in pictures.values()) == 24 + 1  # and the batch
    assert {"finished", f"{result.val_accuracy:.2%}", "versions.numpy"} <= set(page.texts)
    assert (tmp_path / "run/config.yaml").read_text() in page.texts
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(link.startswith("data:") for link in links)
    assert all(attributes.get("http-equiv") != "refresh" for _, attributes in page.tags)


def test_class_names_and_samples_stay_text(make_run):
    names = [MARKUP, "$a_$ 猫\x01"]
    mistake = {"sample": 3, "label": 0, "guess": 1, "loss": 2.0, "png": None}
    files = {
        "evaluation.json": {"step": 20, "class_names": names, "confusion": [[3, 1], [0, 2]], "mistakes": [mistake]},
        "samples.jsonl": [{"step": 20, "text": f"</pre>{MARKUP}\ud800"}],
        "summary.json": {"status": f'">{MARKUP}', "error": MARKUP},
    }
    folder = make_run("odd", files=files, note=MARKUP)
    with matplotlib.rc_context({"text.usetex": True}):  # a user's own matplotlibrc
        assert report(folder).exit_code == 0
    page = Page(folder / "report.html")
    assert not any("id" in attributes for _, attributes in page.tags)
    assert {*names, f"</pre>{MARKUP}?"} <= set(page.texts)
    assert {MARKUP, "$a_$ 猫\ufffd"} <= set(words(page.pictures()["Confusion matrix"]))


def test_a_run_in_progress_reloads_and_its_torn_line_is_passed_over(make_run):
    folder = make_run("live", status="running")
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 30, "split": "train", "loss": NaN}\n{"step": 40, "spl')
    result = report(folder)
    assert (result.exit_code, result.stderr) == (0, "")
    assert Run(folder).curve("train", "loss") == [(10, 2.0)]
    assert ("meta", {"http-equiv": "refresh", "content": "20"}) in Page(folder / "report.html").tags


def test_a_run_that_has_logged_nothing(make_run):
    folder = make_run("new", files={"metrics.jsonl": [], "summary.json": []})
    assert report(folder).exit_code == 0
    assert "Nothing has been logged yet." in Page(folder / "report.html").texts


def test_a_long_curve_is_small_and_keeps_its_spike():
    points = [(step, 5000.0 if step == 77_777 else 1.0) for step in range(100_000)]
    svg = charts.curves([charts.Line(points, "red")], "wide")
    assert len(svg) < 100_000
    assert "1000" in words(svg)


def test_several_runs_are_laid_over_one_another(make_run):
    folders = [
        make_run(f"{lr}-{seed}", lr + seed, seed=seed, optimizer={"lr": lr}) for lr in (0.1, 0.2) for seed in (0, 1)
    ]
    assert report(*folders, "--out", "new/all.html").stdout == f"{Path('new/all.html')}\n"
    pictures = Page("new/all.html").pictures()
    assert {"lr=0.1", "lr=0.2"} <= set(words(pictures["Last validation loss"]))
    for colour in charts.COLOURS[:2]:
        assert pictures["Validation loss"].count(f"fill: none; stroke: {colour}".encode()) == 2


def test_a_report_never_replaces_a_runs_own_files(make_run):
    first, second = make_run("a"), make_run("b")
    assert report(first, "--out", first / "summary.json").exit_code == 2
    assert report(first, second, "--out", first / "report.html").exit_code == 2
    assert Run(first).status == "finished"
