import shutil

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

import kithgraph
from kithgraph.reports.pipeline import publish_report

MARKUP_TITLE_PREFIX = "<img src=x onerror=document.title=1> $x^$ "
OFFLINE_BROWSER_ARGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_BROWSER_ARGS)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reports")

    def publish_step(command, **options):
        return kithgraph.publish(command, directory / command.replace(" ", "-"), **options)

    site = publish_step("generate community", users=150, questions=400, answers=1000)
    questions, answers = site.table("questions").to_arrow(), f"{site.path}/answers"
    titles = [MARKUP_TITLE_PREFIX + title for title in questions["title"].to_pylist()]
    questions_path = directory / "questions.parquet"
    pq.write_table(questions.drop_columns("title").append_column("title", [titles]), questions_path)
    graph = publish_step("graph", edges=f"{site.path}/follows")
    model = publish_step("fit", questions=questions_path, answers=answers, tune=False, rerank=False)
    steps = {
        "graph": graph,
        "similarity": publish_step("similarity", graph=graph),
        "embed": publish_step("embed", graph=graph, clusters=4),
        "routes": publish_step("route", model=model, questions=questions_path),
        "quint": publish_step("quint", graph=graph, as_of="2027-01-05"),
    }
    return {
        "run": publish_report(steps, str(directory / "run")),
        "experts": publish_step(
            "evaluate experts", questions=questions_path, answers=answers, rerank=False
        ),
        "quint": publish_step("evaluate quint", graph=graph),
        "routes": publish_step("evaluate routes", routes=steps["routes"], answers=answers),
        "suggestions": publish_step(
            "evaluate suggestions", suggestions=steps["quint"], follows=f"{site.path}/follows"
        ),
    }


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("name", ["run", "experts", "quint", "routes", "suggestions"])
def test_report_is_self_contained_fits_viewport_and_escapes_text(browser, reports, name, width):
    page, requested = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url := f"file://{reports[name].uri('report.html')}")
    assert [request_url for request_url in requested if not request_url.startswith("data:")] == [
        url
    ]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    images_loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
    assert len(images_loaded) >= 3
    assert all(images_loaded)
    assert page.inner_text("h1 + .summary").endswith(".")
    assert name not in ("run", "experts") or MARKUP_TITLE_PREFIX in page.inner_text("body")
