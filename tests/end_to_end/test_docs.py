"""The manual's examples run, in the order in which a reader meets them, and its links resolve."""

import re
import shutil
import sys

import pytest

from tests.end_to_end.pipeline import ROOT, run_command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def read_code_blocks(page, language):
    """Return the concatenated `language` code blocks of the manual's `page`."""
    code_blocks = re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S
    )
    assert code_blocks
    return "\n".join(code_blocks)


def test_walkthrough_examples_run(shared_data, tmp_path):
    shutil.copytree(shared_data / "qa" / "beer", tmp_path / "beer")
    stdout = run_command(
        "bash", "-ec", read_code_blocks("walkthrough.md", "sh"), cwd=tmp_path
    ).stdout
    assert "question_id  rank  user_id" in stdout
    assert (tmp_path / "out/evaluation/report.html").exists()


def test_python_examples_run(tmp_path):
    run_command(sys.executable, "-c", read_code_blocks("python.md", "python"), cwd=tmp_path)
    assert (tmp_path / "out/graph/_manifest.json").exists()


def test_notebook_guide_prints_its_outputs_without_spark(forbid_spark, capsys):
    variables = {}
    exec(read_code_blocks("notebook.md", "python"), variables)
    printed_lines = capsys.readouterr().out.splitlines()
    assert set(filter(None, read_code_blocks("notebook.md", "text").splitlines())) <= {
        *printed_lines
    }
    routes = variables["routes"]
    assert len(routes) == 3
    assert variables["experts"].user_ids == routes["user_id"].tolist()


def test_pipeline_examples_run(tmp_path):
    (tmp_path / "nightly.toml").write_text(read_code_blocks("pipelines.md", "toml"))
    assert (
        "Similar users"
        in run_command("bash", "-ec", read_code_blocks("pipelines.md", "sh"), cwd=tmp_path).stdout
    )


def test_similarity_examples_run(tmp_path):
    stdout = run_command(
        "bash", "-ec", read_code_blocks("similarity.md", "sh"), cwd=tmp_path
    ).stdout
    assert "recall" in stdout


def test_embedding_examples_run(tmp_path):
    commands = read_code_blocks("embeddings.md", "sh")
    assert "clusters: 8" in run_command("bash", "-ec", commands, cwd=tmp_path).stdout


def test_quint_examples_run(tmp_path):
    stdout = run_command("bash", "-ec", read_code_blocks("quint.md", "sh"), cwd=tmp_path).stdout
    assert "rankings: 10 rows" in stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
