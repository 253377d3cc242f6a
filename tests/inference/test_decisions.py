import numpy as np
import openpyxl
import pytest

from partnet import PartnetError
from partnet.data.class_lists import Taxonomy, read_class_list, read_taxonomy
from partnet.evaluation.metrics import HeldOut
from partnet.inference.decisions import Decision, build_decision_rule
from partnet.inference.observations import encode_probabilities, pool_records

CLASSES = ["Canis latrans", "Canis lupus", "Lynx rufus", "fox, red"]
TAXONOMY = Taxonomy(
    ("species", "genus", "family"),
    dict(zip(CLASSES, [("Canis", "Canidae")] * 2 + [("Lynx", "Felidae"), ("Vulpes", "Canidae")], strict=True)),
)
TAXONOMY_ROWS = (
    'Canis latrans,Canis,Canidae\nCanis lupus,Canis,Canidae\nLynx rufus,Lynx,Felidae\n"fox, red",Vulpes,Canidae\n'
)
TAXONOMY_TABLE = [TAXONOMY.ranks, *((name, *taxa) for name, taxa in TAXONOMY.ancestors.items())]
HEADER = "species,genus,family\n"


@pytest.mark.parametrize(
    ("probabilities", "unfamiliar", "expected"),
    [
        ([0.85, 0.05, 0.05, 0.05], False, (False, "Canis latrans", "species", 0.85)),
        ([0.5, 0.4, 0.05, 0.05], False, (True, "Canis", "genus", 0.9)),
        ([0.3, 0.2, 0.1, 0.4], False, (True, "Canidae", "family", 0.9)),
        ([0.3, 0.2, 0.4, 0.1], False, (True, None, None, None)),
        ([0.85, 0.05, 0.05, 0.05], True, (True, None, None, None)),
    ],
)
def test_decision_gives_the_finest_confident_taxon(probabilities, unfamiliar, expected):
    rule = build_decision_rule(CLASSES, min_confidence=0.8, taxonomy=TAXONOMY)
    assert tuple(rule.decide(np.array([probabilities]), [unfamiliar])[0].as_json().values()) == expected


def test_class_list_renormalizes_and_flags_an_excluded_class():
    rule = build_decision_rule(CLASSES, min_confidence=0.7, classes=["lynx_rufus", "Canis lupus"])
    probabilities = np.array([[0.5, 0.1, 0.4, 0], [0.99, 0.01, 0, 0], [1, 0, 0, 0]], np.float32)
    assert rule.class_names == ["Canis lupus", "Lynx rufus"]
    np.testing.assert_allclose(rule.restrict(probabilities), [[0.2, 0.8], [1, 0], [0.5, 0.5]], atol=1e-6)
    assert rule.decide(probabilities, [False] * 3) == [Decision(False), Decision(True), Decision(True)]


def test_auto_threshold_comes_from_held_out_predictions():
    held_out = HeldOut(np.array([0.9, 0.7, 0.6]), np.array([True, True, False]), np.arange(3))
    assert build_decision_rule(CLASSES, held_out, min_confidence="auto").min_confidence == 0.7
    assert build_decision_rule(CLASSES, held_out, taxonomy=TAXONOMY).min_confidence == 0.7
    assert build_decision_rule(CLASSES, held_out).min_confidence is None


@pytest.mark.parametrize("min_confidence", ["auto", 80, -0.1, float("nan"), "high"])
def test_unusable_min_confidence_raises(min_confidence):
    with pytest.raises(PartnetError, match="number from 0 to 1"):
        build_decision_rule(CLASSES, min_confidence=min_confidence)


@pytest.mark.parametrize(
    "text",
    [
        "Canis lupus\nfox, red\n",
        "\ufeff# Alps\r\n\r\n canis_lupus \r\nFOX,  RED\r\nUrsus arctos\r\n",
        'Checklist\nid;name;note\n1;Canis lupus;rare\n2;"fox, red";\n',
        'Canis lupus, "fox, red"',
    ],
)
def test_read_class_list_accepts_lists_and_tables(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    assert read_class_list(tmp_path / "list.txt", CLASSES) == ["Canis lupus", "fox, red"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Canis lupus\nLynx rufus\nCanis latrnas\n", "Did you mean 'Canis latrans'"),
        ("Canis lupus\nUrsus arctos\n", "at least 2"),
        ("\n", "empty"),
    ],
)
def test_read_class_list_rejects_misspelled_and_short_lists(tmp_path, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(PartnetError, match=message):
        read_class_list(tmp_path / "list.txt", CLASSES)


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        (HEADER + TAXONOMY_ROWS, TAXONOMY.ranks),
        (f"Mammals\n\n{HEADER}Ursus arctos,Ursus,Ursidae\n{TAXONOMY_ROWS},,\n", TAXONOMY.ranks),
        ((HEADER + TAXONOMY_ROWS).replace(",", ";").replace("; red", ", red"), TAXONOMY.ranks),
        (HEADER + TAXONOMY_ROWS.replace("lupus,Canis", "LUPUS, canis"), TAXONOMY.ranks),
        ("species,genus,family,Remarks\n" + TAXONOMY_ROWS.replace("\n", ",rare\n", 1), TAXONOMY.ranks),
        ("\n".join("\t".join(row[::-1]) for row in TAXONOMY_TABLE), TAXONOMY.ranks),
        (TAXONOMY_ROWS, ("class", "rank 1", "rank 2")),
        (f"Canis aureus,Canis,Canidae\n{TAXONOMY_ROWS}", ("class", "rank 1", "rank 2")),
    ],
)
def test_read_taxonomy_accepts_spreadsheet_variants(tmp_path, text, ranks):
    (tmp_path / "taxonomy.csv").write_text(text)
    assert read_taxonomy(tmp_path / "taxonomy.csv", CLASSES) == Taxonomy(ranks, TAXONOMY.ancestors)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + TAXONOMY_ROWS.replace("Lynx rufus", "Lynx lynx"), "lacks these classes: Lynx rufus"),
        (HEADER + TAXONOMY_ROWS.replace("lupus,Canis,Canidae", "lupus,Canis,Felidae"), "row 3: 'Canis' belongs to"),
        (f"{HEADER}{TAXONOMY_ROWS}Lynx rufus,Felis,Felidae\n", "row 6: 'Lynx rufus' belongs to"),
        ("\n".join(CLASSES), "only one column"),
    ],
)
def test_read_taxonomy_rejects_missing_and_conflicting_rows(tmp_path, text, message):
    (tmp_path / "taxonomy.csv").write_text(text)
    with pytest.raises(PartnetError, match=message):
        read_taxonomy(tmp_path / "taxonomy.csv", CLASSES)


def test_workbook_serves_as_taxonomy_and_class_list(tmp_path):
    workbook = openpyxl.Workbook()
    for row in TAXONOMY_TABLE:
        workbook.active.append(row)
    workbook.save(tmp_path / "taxonomy.xlsx")
    assert read_taxonomy(tmp_path / "taxonomy.xlsx", CLASSES) == TAXONOMY
    assert read_class_list(tmp_path / "taxonomy.xlsx", [*CLASSES, "Ursus arctos"]) == CLASSES


def make_record(probabilities, unfamiliar=False):
    return {"label": "any", "unfamiliar": unfamiliar, "probabilities": encode_probabilities(np.array(probabilities))}


def test_pooling_averages_whole_probability_vectors():
    # The last class is sixth in each image, and first on average.
    records = [make_record([*first, 0.15]) for first in ([0.17] * 5 + [0] * 5, [0] * 5 + [0.17] * 5)]
    actual = pool_records(records, build_decision_rule(list("abcdefghijk")))
    assert (actual["label"], actual["confidence"], actual["voted"]) == ("k", 0.15, 2)


def test_pooling_counts_voters_and_is_not_calibrated():
    records = [make_record([0.6, 0.4]), *[make_record([0, 1], True)] * 5, {"label": None, "error": "truncated"}]
    actual = pool_records(records, build_decision_rule(["fox", "hare"], min_confidence=0.7))
    expected = {
        "label": "fox",
        "photos": 6,
        "voted": 1,
        "calibrated": False,
        "needs_review": True,
        "error": "truncated",
    }
    assert expected.items() <= actual.items()
