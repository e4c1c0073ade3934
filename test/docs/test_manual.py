"""The manual's examples run as printed, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import rockgen
from rockgen.tools import opt_main
from rockgen.tools.rockgen_main import main
from support.handwritten import kernel_text

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def transcripts():
    for page in PAGES:
        for number, block in enumerate(blocks(page, "console")):
            command, _, output = block.replace("\\\n", "").partition("\n")
            if found := re.search(r"(?:\$ |/bin/)rockgen (.*)", command):
                yield pytest.param(shlex.split(found[1]), output, id=f"{page.stem}-{number}")


@pytest.mark.parametrize(("arguments", "output"), list(transcripts()))
def test_a_command_prints_what_the_manual_shows(arguments, output, capfd):
    assert main(arguments) == 0
    assert capfd.readouterr().out == output


@pytest.mark.parametrize(
    ("page", "shape"),
    [
        ("../README", (2, 8, 1, 64)),
        ("python", (16, 1, 64)),
        ("fusion", (3, 64)),
        ("gemm", (1, 8, 32)),
        ("serving", (2, 8, 1, 64)),
        ("linear-attention", (1, 2, 100, 64)),
        ("training", (1, 4, 40, 32)),
        ("flash-attn", (2, 24, 4, 64)),
    ],
)
def test_a_page_opens_with_a_whole_program(page, shape):
    names = {}
    exec(blocks(ROOT / "docs" / f"{page}.md", "python")[0], names)
    assert names["o"].shape == shape


def test_the_packed_call_mixes_prefill_and_decode():
    pool = np.zeros((4, 2, 16, 64), np.float16)
    names = {
        "rockgen": rockgen,
        "q": np.ones((3, 4, 64), np.float16),
        "k_pool": pool,
        "v_pool": pool + np.arange(16, dtype=np.float16)[:, None],
        "starts": np.array([0, 2, 3], np.int32),
        "table": np.array([[0, 1], [2, 3]], np.int32),
        "lengths": np.array([10, 5], np.int32),
    }
    exec(next(block for block in blocks(ROOT / "docs" / "serving.md", "python") if "k_pool" in block), names)
    assert names["o"][:, 0, 0] == pytest.approx([4, 4.5, 2], abs=0.01)  # The mean index of each row's keys.


def test_the_engine_s_calls_follow_on_from_the_first_example():
    first, *others = blocks(ROOT / "docs" / "serving.md", "python")
    chosen = [block for block in others if re.search("append_kv|tree_mask|precompile", block)]
    exec("\n".join([first, *chosen]), names := {})
    assert names["pools"][0, 7, 0, 4, 0] == 20 and names["o"].shape == (2, 8, 3, 64) and len(names["programs"]) == 2


@pytest.mark.full
def test_the_parts_of_a_merge_add_up_to_the_gradient_of_the_whole():
    exec("\n".join(blocks(ROOT / "docs" / "training.md", "python")[1:]), names := {})
    d_out, *operands = (names[name] for name in ("d_out", "q", "k", "v"))
    whole = rockgen.attention_backward(d_out, *operands, *rockgen.attention(*operands, return_lse=True))
    np.testing.assert_allclose(names["dq"], whole[0], atol=1e-5)


def test_the_emulator_runs_other_assembly():
    copy = "global_load_dword v2, v1, s[4:5]\ns_waitcnt vmcnt(0)\nglobal_store_dword v1, v2, s[6:7]"
    names = {"assembly": kernel_text(copy), "x": np.arange(256, dtype=np.uint32), "y": np.zeros(256, np.uint32)}
    exec(blocks(ROOT / "docs" / "emulator.md", "python")[0], names)
    assert (names["y"] == names["x"]).all()
    assert names["counters"].workgroups == 8


WALKTHROUGH = ROOT / "docs" / "walkthrough.md"
STAGES = re.findall(r"^## [^\n]*`([^`\n]*)`\n.*?^```\w+\n(.*?)^```", WALKTHROUGH.read_text(), re.DOTALL | re.MULTILINE)


def walkthrough_flags():
    return blocks(WALKTHROUGH, "sh")[0].replace("\\\n", "").split()[1:]


def test_the_walkthrough_takes_the_readmes_example_through_every_stage():
    assert [*walkthrough_flags(), "-pv"] == next(transcripts()).values[0]
    assert len(STAGES) == len(blocks(WALKTHROUGH, "(?:mlir|asm)")) == 6


@pytest.mark.parametrize(("request_", "excerpt"), STAGES, ids=[stage for stage, _ in STAGES])
def test_an_excerpt_is_what_the_compiler_prints(request_, excerpt, tmp_path):
    printed, gridwise = str(tmp_path / "printed"), str(tmp_path / "gridwise")
    if request_.startswith("rockgen-opt"):
        assert main([*walkthrough_flags(), "--emit=gridwise", "-o", gridwise]) == 0
        assert opt_main.main([gridwise, *request_.split()[1:], "-o", printed]) == 0
    else:
        assert main([*walkthrough_flags(), request_, "-o", printed]) == 0
    lines = iter(Path(printed).read_text().splitlines())  # Each search goes on from the last, so the order counts.
    for shown in excerpt.splitlines():
        pattern = re.escape(shown.strip()).replace(re.escape("..."), ".*")
        assert any(re.fullmatch(pattern, line.strip()) for line in lines), shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:dialect|examples|passes|rockgen|test|tools)/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_adding_a_mask_lists_the_files_that_name_one():
    section = (ROOT / "docs" / "architecture.md").read_text().split("## Adding a mask")[1].split("\n## ")[0]
    listed = re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE)
    sources = {
        path.resolve() for top in ("dialect", "passes", "rockgen", "tools") for path in (ROOT / top).rglob("*.py")
    }
    found = [path for path in sources if re.search("causal_?look_?back", path.read_text(), re.IGNORECASE)]
    assert sorted(listed) == sorted(path.relative_to(ROOT.resolve()).as_posix() for path in found)
    uses = re.findall(r"^\| `(.*?)` \| a use: ", section, re.MULTILINE)
    assert len(listed) - len(uses) <= 9
    # The label must not excuse a file that every mask would have to change.
    assert [path for path in uses if not re.match("rockgen/(torch|bench)/|passes/linear_attention", path)] == []
