import csv
import io
import json
import unicodedata
from datetime import datetime
from itertools import islice

import openpyxl
import pytest
from helpers import write_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from partnet import PartnetError, Reading
from partnet.data import manifest
from partnet.data.delimited_text import parse_records
from partnet.data.sources import estimate_sample_count, read_dataset, read_inputs


@pytest.fixture
def read_manifest(tmp_path):
    write_image(tmp_path / "pics" / "b.png")
    Image.new("RGB", (500, 400)).save(tmp_path / "pics" / "a.png")

    def read_manifest(content, **reading):
        (tmp_path / "m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(tmp_path / "m.csv", Reading(**reading)).samples

    return read_manifest


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\npics/a.png,007,train\npics/b.png,NA,test\n",
        "\ufeffPath;LABEL;Split\r\npics\\a.png;007;Training\r\npics\\b.png;NA;TEST",
        "path\tlabel\tsplit\rpics/a.png\t007\ttrain\rpics/b.png\tNA\ttest\r",
        "Survey, 2026\n,,\n\npath,label,split,,\n\npics/a.png,007,train,,\n,,\npics/b.png,NA,test\n",
        'sep=;\n"split";"label";"path"\n"train";"007";"pics/a.png"\n"test";"NA";"pics/b.png"\n',
        " path , label , split\npics/a.png , 007\xa0, train\npath,label,split\npics/b.png, NA , test\n",
        'path,label,split,note\npics/a.png,007,train,"x;y\nz"\npics/b.png,NA,test\npics/a.png,007,train\n',
        'path\tlabel\tsplit\tnote\npics/a.png\t007\ttrain\t"big one\npics/b.png\tNA\ttest\tabout 5"\n',
        'path\tlabel\tsplit\tnote\npics/a.png\t007\ttrain\t"big" one\n"pics/b.png"\t"NA"\ttest\t"x\n\ny"\n',
        ",filePath,scientificName,data set\n0,./pics/a.png,007,train\n1,pics//b.png,NA,test\n",
        "path,label,is_test\npics/a.png,007,0\npics/b.png,NA,1\n",
        "path,label,split,x1,y1,x2,y2\npics/a.png,007,train,NA,NA,NA,NA\npics/b.png,NA,test,,,,\n",
        pytest.param(
            f"path,label,split,mask\npics/a.png,007,train,{'x' * 200_000}\npics/b.png,NA,test\n", id="long cell"
        ),
    ],
)
def test_manifest_dialects_give_same_samples(read_manifest, tmp_path, text):
    field_size_limit = csv.field_size_limit()
    assert [(sample.path, sample.label, sample.split, sample.box) for sample in read_manifest(text)] == [
        (tmp_path / "pics/a.png", "007", "train", None),
        (tmp_path / "pics/b.png", "NA", "test", None),
    ]
    assert csv.field_size_limit() == field_size_limit


@given(st.lists(st.lists(st.text('ab"\n,', max_size=4), min_size=2, max_size=4), min_size=1, max_size=4))
def test_tsv_parser_inverts_csv_writer(records):
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(records)
    assert list(parse_records(text.getvalue(), "\t")) == records


def test_workbook_is_read_with_typed_cells(read_manifest, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the survey"])
    sheet = workbook.create_sheet("Images")
    for row in (["Survey"], [], ["Path", "Label", "is_valid", "Date"]):
        sheet.append(row)
    sheet.append(["pics\\a.png", 7, False, datetime(2026, 5, 1, 10, 30)])
    sheet.append(["pics/b.png", "008", True])
    workbook.save(tmp_path / "m.xlsx")
    first, second = read_dataset(tmp_path / "m.xlsx", Reading()).samples
    assert (first.path, first.label, first.split) == (tmp_path / "pics/a.png", "7", "train")
    assert (first.columns["Date"], second.label, second.split) == ("2026-05-01 10:30:00", "008", "validation")

    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "m.xlsx")
    with pytest.raises(PartnetError, match="several sheets"):
        read_dataset(tmp_path / "m.xlsx", Reading())
    (tmp_path / "m.xlsx").write_text("path,label")
    with pytest.raises(PartnetError, match="workbook cannot be read"):
        read_dataset(tmp_path / "m.xlsx", Reading())


def test_reading_names_columns_and_root(read_manifest, tmp_path):
    reading = {"path_column": "my_file", "label_column": "kind", "split_column": "use", "root": tmp_path / "pics"}
    (sample,) = read_manifest("My file,Kind,Use,label,split\na.png,wren,test,x,train\n", **reading)
    assert (sample.path, sample.label, sample.split) == (tmp_path / "pics/a.png", "wren", "test")


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("is_valid", ("False", "TRUE"), ["train", "validation"]),
        ("is_training_image", ("1", "0"), ["train", "test"]),
        ("is_valid,is_test", ("yes,no", "no,yes"), ["validation", "test"]),
        ("set", ("A", "B"), ["train", "train"]),
    ],
)
def test_split_columns_are_recognized(read_manifest, columns, cells, expected):
    samples = read_manifest(f"path,label,{columns}\npics/a.png,x,{cells[0]}\npics/b.png,y,{cells[1]}\n")
    assert [sample.split for sample in samples] == expected


@pytest.mark.parametrize(
    ("header", "cells", "file"),
    [
        ("id", "c", "train/c.png"),
        ("path", "PICS/C.PNG", "pics/c.png"),
        ("path", "é/c.png", unicodedata.normalize("NFD", "é/c.png")),
        ("RootFolder,File,RelativePath", "Survey,c.png,Station1\\Card1", "Station1/Card1/c.png"),
        ("name,folder", "c.png,holiday", "c.png"),
        ("image", "/data/upload/c.png", "data/upload/c.png"),
        ("image", "/data/upload/3/0a1b2c3d-c.png", "c.png"),
        ("image", "/data/local-files/?d=my%20site/c.png", "my site/c.png"),
        ("path", "C:\\Users\\me\\site\\c.png", "site/c.png"),
        ("path", "file:///C:/my%20site/c.png", "my site/c.png"),
        ("path", "../input/birds/site/c.png", "site/c.png"),
    ],
)
def test_recorded_path_is_matched_to_file(read_manifest, tmp_path, header, cells, file):
    write_image(tmp_path / file)
    (sample,) = read_manifest(f"{header},label\n{cells},x\n")
    assert sample.path.samefile(tmp_path / file)


def test_missing_file_is_not_matched_to_namesake(read_manifest, tmp_path):
    samples = read_manifest("path,label\npics/a.png,x\nother/pics/b.png,y\n")
    assert samples[1].path == tmp_path / "other/pics/b.png"


def test_file_names_in_two_directories_are_ambiguous(read_manifest, tmp_path):
    for directory in ("images", "images_small"):
        write_image(tmp_path / directory / "c.png")
    with pytest.raises(PartnetError, match=r"several directories.*--root"):
        read_manifest("path,label\nc.png,x\n")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("7.0", "7", ["7", "7"]),
        ("TRUE", "True", ["TRUE", "TRUE"]),
        ("Cooper's hawk", "cooper\u2019s\xa0 hawk", ["Cooper's hawk"] * 2),
        ("'=1+1", "'quoted'", ["=1+1", "'quoted'"]),
        ("blue\xa0tit", "wren", ["blue tit", "wren"]),
        ("a", "A", ["a", "A"]),
        ("1.1", "1.10", ["1.1", "1.10"]),
    ],
)
def test_spellings_of_one_label_are_merged(read_manifest, first, second, expected):
    samples = read_manifest(f"path,label\npics/a.png,{first}\npics/b.png,{second}\n")
    assert [sample.label for sample in samples] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\npath,label\npics/a.png,x\n\npics/b.png, \n", "row 5: the label is blank"),
        ("path,label\npics/a.png,#N/A\n", "row 2: the label is #N/A"),
        ("path,label\npics/a.png,007\npics/b.png,7\n", "'007' and '7' may be one class"),
        ("path,label\npics/a.png,x\n./pics/a.png,y\n", "row 3: .* two labels: 'y' here and 'x' in row 2"),
        ("path,label,split\npics/a.png,x,train\npics/a.png,x,test\n", "row 3: .* two splits"),
        ("path,label,split\npics/a.png,x,tset\n", "row 2: the split is 'tset'"),
        ("path,label,split\npics/a.png,x,1\n", "row 2: the split is '1'"),
        ("path,label\npics/a.png,wren, young\n", "row 2: it has more cells"),
        ('path,label\npics/a.png,"wren\npics/b.png,tit\n', "row 2: a quote is misplaced"),
        ('path,label,note\npics/a.png,wren,"big\npics/b.png,tit,5"\n', "row 2: a quote is misplaced"),
        ("path,label,Label\npics/a.png,x,y\n", "2 columns are named 'label'"),
        ("path,species,common_name\npics/a.png,x,y\n", "--label-column: path, species"),
        ("path,a,b\npics/a.png,1,0\npics/b.png,0,1\npics/c.png,1,1\n", "row 4: .* one label"),
        ('path,label\npics/a.png,"{""choices"":[""a"",""b""]}"\n', "row 2: .* one choice"),
        ("where,label\npics/a.png,x\n", "--path-column.*where, label"),
        ("path,label\na.png,x\n", "--root"),
        ("id,image_url,scientific_name\n1,https://photos.example.invalid/1.jpg,x\n", "URLs.*download them first"),
        ("path,label\n", "no rows"),
        ("path,label\npics/a.png,mésange\n".encode("cp1252"), "not UTF-8"),
        ("path,label\npics/a.png,x\n".encode("utf-16-le"), "not UTF-8"),
        ('path,label,x1,y1,x2,y2\npics/a.png,x,0,0,"1,200",9\n', "row 2: x2 is '1,200', which can be read in two"),
        ("path,label,x1,y1,x2,y2\npics/a.png,x,0,0,,9\n", "row 2: x2 is ''"),
        ("path,label,x1,y1,x2,y2\npics/a.png,x,5,0,4,9\n", "row 2: .* no area"),
        ("path,label,bbox\n" + 'pics/a.png,x,"[200, 100, 450, 380]"\n' * 3, "overrun their images"),
        ("path,label,x,y,w,h\n" + "pics/a.png,x,5.2,4.8,90.4,91.1\n" * 3, "unit of the boxes is ambiguous"),
    ],
)
def test_invalid_manifest_error_names_cause(read_manifest, content, message):
    with pytest.raises(PartnetError, match=message):
        read_manifest(content)


RECTANGLE = json.dumps([{"x": 10, "y": 20, "width": 40, "height": 40, "rotation": 0, "rectanglelabels": ["x"]}])


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("label,left,top,right,bottom", "x,50,80,250,240"),
        ("label,x,y,width,height", 'x,"50,0",80,200,160'),
        ("label,XMin,XMax,YMin,YMax", "x,0.1,0.5,0.2,0.6"),
        ("width,height,class,xmin,ymin,xmax,ymax", "500,400,x,50,80,250,240"),
        ("label,bboxX,bboxY,bboxWidth,bboxHeight", "x,0.1,0.2,0.4,0.4"),
        ("label,x_center,y_center,width,height", "x,0.3,0.4,0.4,0.4"),
        ("label,xtl,ytl,xbr,ybr", "x,50,80,250,240"),
        ("label,bbox", 'x,"[50, 80, 200, 160]"'),
        ("label,x,y,width,height,original_width,original_height", "x,10,20,40,40,500,400"),
        ("label,x,y,width,height,original_width,original_height", "x,50,80,200,160,500,400"),
        ("label,x_percent,y_percent,w_percent,h_percent", "x,10,20,40,40"),
        ("label,x,y,w,h", "x,10%,20%,40%,40%"),
        ("label", '"' + RECTANGLE.replace('"', '""') + '"'),
    ],
)
def test_box_standards_give_same_pixels(read_manifest, header, cells):
    (sample,) = read_manifest(f"path,{header}\npics/a.png,{cells}\n")
    assert sample.label == "x"
    assert sample.get_crop_box((500, 400)) == pytest.approx((50, 80, 250, 240))


def test_read_inputs_parses_manifest_lazily(read_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_ROWS", 10)
    (tmp_path / "m.csv").write_text("path,note\n" + "pics/a.png,x\n" * 25 + ",the path is blank\n")
    samples = read_inputs(tmp_path / "m.csv", Reading())
    assert len(list(islice(samples, 20))) == 20
    with pytest.raises(PartnetError, match="row 27: the path is blank"):
        next(samples)
    assert estimate_sample_count([tmp_path / "m.csv", tmp_path / "pics", "c.jpg"], Reading()) == 26 + 2 + 1
