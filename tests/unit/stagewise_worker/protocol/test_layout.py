import re

from stagewise_worker.protocol.layout import runs_folder, slug, stage_path

IDS = ["Run_1", "run.1", "run-1", "run:1", "run+1", "é", "ü", "..", "a/b", "A" * 250, "A" * 249 + "B"]


def test_any_ids_give_distinct_names_that_suit_a_path_and_both_clouds_labels():
    assert all(re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", slug(id)) for id in IDS)
    paths = {runs_folder(a) + stage_path(b, c, c) for a in IDS for b in IDS for c in IDS}
    assert len({path.lower() for path in paths}) == len(IDS) ** 3
