"""The code in the README and the manual runs, and their links lead somewhere."""

import ast
import functools
import os
import re
import threading
from pathlib import Path

import pytest
import torch

import sharded
from examples.gpt import GPT, Block

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_readme_and_the_api_reference_run_on_two_ranks(ranks, tmp_path):
    (readme,), reference = code_in(ROOT / "README.md"), code_in(ROOT / "docs" / "api.md")

    def program():
        before, names = os.getcwd(), {}
        os.chdir(tmp_path)
        try:
            exec(readme, names)
            names["batches"] = torch.randn(2, 8, 64, device=names["job"].device)
            for block in reference:
                exec(block, names)
        finally:
            os.chdir(before)
        return len(names["state"])

    assert ranks.run(program) == [8, 0]
    assert (tmp_path / "run" / "last" / "model.safetensors").exists()


def test_the_pages_on_checkpoints_recomputation_and_moving_over_run(ranks, tmp_path):
    def program():
        def fresh():
            module = GPT(layers=2, width=16)
            model = sharded.ShardedModule(torch.nn.Linear(4, 4))
            optimizer = torch.optim.AdamW(model.parameters())
            names = {"model": model, "optimizer": optimizer, "module": module, "block": GPT(1, 16).blocks[0]}
            names |= {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "build_model": lambda: module}
            names |= {"batch": torch.zeros(1, 4, dtype=torch.long), "told_to_stop": threading.Event()}
            return names | {"torch": torch, "sharded": sharded, "functools": functools, "Block": Block, "path": "saved"}

        before = os.getcwd()
        os.chdir(tmp_path)
        try:
            alternatives, selective = code_in(ROOT / "docs" / "recompute.md")
            first, second, rest = alternatives.split("\n", 2)
            others = code_in(ROOT / "docs" / "checkpoints.md") * 2 + code_in(ROOT / "docs" / "moving-over.md")
            for block in [first, second, rest, selective, *others]:
                exec(block, fresh())
        finally:
            os.chdir(before)

    ranks.run(program)
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"run", "runs", "saved"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_that_needs_a_cluster_or_a_download_parses_and_names_what_exists(page):
    for block in code_in(page):
        ast.parse(block)
        assert [name for name in re.findall(r"\bsharded\.(\w+)\(", block) if not hasattr(sharded, name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
