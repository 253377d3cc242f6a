import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from helpers import write_image
from prediction_helpers import make_prediction

from partnet import PartnetError
from partnet.delivery.sidecars import write_sidecars

USER_SIDECAR = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
 <r:Description r:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"/>
 <r:Description r:about="" xmlns:dc="http://purl.org/dc/elements/1.1/">
  <!-- kept -->
  <dc:subject><r:Bag><r:li>snow</r:li><r:li>fox</r:li></r:Bag></dc:subject>
 </r:Description>
</r:RDF></x:xmpmeta>
<?xpacket end="w"?>"""

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="ExifTool is not installed")


def read_subjects(path):
    return [item.text for item in ElementTree.parse(path).findall(".//{*}subject//{*}li")]


def run_exiftool(*arguments):
    return subprocess.check_output(["exiftool", "-q", *arguments])


@needs_exiftool
def test_exiftool_reads_keywords_with_markup_and_separators(tmp_path):
    label = '<b>a/b|c & "ミソサザイ"'
    write_sidecars([make_prediction(write_image(tmp_path / "a.jpg"), label, needs_review=True)])
    (tags,) = json.loads(run_exiftool("-json", tmp_path / "a.jpg.xmp"))
    assert tags["Subject"] == [label, "needs review"] and "Warning" not in tags
    assert [len(tag.split("/")) for tag in tags["TagsList"]] == [2, 2]
    assert [len(tag.split("|")) for tag in tags["HierarchicalSubject"]] == [2, 2]


@needs_exiftool
def test_sidecar_edited_by_exiftool_keeps_its_edits(tmp_path):
    image, sidecar = write_image(tmp_path / "a.jpg"), tmp_path / "a.jpg.xmp"
    write_sidecars([make_prediction(image)])
    run_exiftool("-overwrite_original", "-Subject+=snow", "-Rating=5", sidecar)
    write_sidecars([make_prediction(image, "hare")])
    (tags,) = json.loads(run_exiftool("-json", sidecar))
    assert (tags["Subject"], tags["TagsList"], tags["Rating"]) == (["snow", "hare"], "partnet/hare", 5)


@pytest.mark.parametrize("name", ["a.jpg.xmp", "a.xmp"])
def test_existing_sidecar_keeps_everything_but_earlier_predictions(tmp_path, name):
    image, sidecar = write_image(tmp_path / "a.jpg"), tmp_path / name
    original = image.read_bytes()
    sidecar.write_text(USER_SIDECAR)
    for label, expected in (("fox", []), ("hare", ["hare"]), ("a\x1bb", ["a b"])):
        assert [write_sidecars([make_prediction(image, label)]) for _ in range(2)] == [1, 0]
        assert read_subjects(sidecar) == ["snow", "fox", *expected]
    assert all(text in sidecar.read_text() for text in ('xmp:Rating="4"', "<!-- kept -->", '<?xpacket end="w"?>'))
    assert len(list(tmp_path.iterdir())) == 2 and image.read_bytes() == original


def test_sidecar_that_the_user_corrected_is_unchanged(tmp_path):
    predictions, sidecar = [make_prediction(write_image(tmp_path / "a.jpg"))], tmp_path / "a.jpg.xmp"
    write_sidecars(predictions)
    sidecar.write_text(sidecar.read_text().replace(">fox<", ">wolf<"))
    assert write_sidecars(predictions) == 0 and read_subjects(sidecar) == ["wolf"]


@pytest.mark.parametrize("content", ["<x:xmpmeta", "<notes/>"])
def test_unparsable_sidecar_is_reported_and_the_others_are_written(tmp_path, content):
    (tmp_path / "a.jpg.xmp").write_text(content)
    with pytest.raises(PartnetError, match=r"a\.jpg\.xmp: it cannot be read as XMP"):
        write_sidecars([make_prediction(write_image(tmp_path / name)) for name in ("a.jpg", "b.jpg")])
    assert (tmp_path / "a.jpg.xmp").read_text() == content and read_subjects(tmp_path / "b.jpg.xmp") == ["fox"]
