"""No row of a shapes file is dropped or misread in silence."""

import pytest

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.inputs.shape_files import read_shapes

FIRST, SECOND = (8, 384, 512), (40, 640, 256)


@pytest.fixture
def read(tmp_path, monkeypatch, capsys):
    def read(text):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "s").write_text(text)
        shapes = read_shapes((tmp_path / "s").relative_to(tmp_path))
        said = [
            line.removeprefix("narrowbench: s: ") for line in capsys.readouterr().err.split("\n")
        ]
        return [tuple(shape.values()) for shape in shapes], said[:-1]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,x\n8,384,512,max\n40,640,256,sum\n",
        "x,m,n,k\nsum,8,384,512\nTotal,40,640,256\n",
        "x,m,n,k\n#1 up,8,384,512\n# 2: down,40,640,256\n",
        'x,m,n,k\n"#up",8,384,512\n```,\n#2,40,640,256\n',
        'm,n,k,x\n8,384,512,a 5" tile\n40,640,256,"two\nlines, 1, 2"\n',
        'x,m,n,k\n"two\nlines",8,384,512\n"b" ,40,640,256\n',
        "m,n,k,x\n8,384,512,001\n40,640,256,008\n",
        "m,n,k,x\n8,384,512,32\n40,640,256,128\n",
        "m,n,k,x\n8,384,512,last\n40,640,256,2\n",
        'm,n,k,x\n8,384,512,last\n40,640,256,"128"\n',
        "m;n;k;x\n008;384;512;a\n040;640;256;128\n",
        "M (tokens),n [out],K(in),x\n8,384,512,a\n40,640,256,\n",
        '[{"m": 8, "n": 384, "k": 512}, {"m": 40, "N (out)": 640, "k": 256, "x": 1}]',
    ],
)
def test_a_label_or_a_note_never_costs_a_row(read, text):
    assert read(text) == ([FIRST, SECOND], ["ignored the column 'x'"])


@pytest.mark.parametrize(
    ("above", "below", "message"),
    [
        ("", "Total,48,1024,768\n", "skipped line 4 (a total)"),
        ("", 'Subtotal,48,"1,024",768\nSUM:,48,,\n', "skipped lines 4, 5 (a total)"),
        ("", "# a remark\n#off,1,128,128\n", "skipped line 5 (commented out)"),
        ("Layers\nqkv,1,128,128\n", "", "skipped line 2 (above the header)"),
    ],
)
def test_a_row_that_is_skipped_is_named(read, above, below, message):
    shapes, said = read(f"{above}x,m,n,k\na,8,384,512\nb,40,640,256\n{below}")
    assert (shapes, said) == ([FIRST, SECOND], [message, "ignored the column 'x'"])


@pytest.mark.parametrize(
    ("text", "shape", "said"),
    [
        ("m,n,k\n8,384,512\n", FIRST, []),
        ("| **M** | `n` | k |\n|-|-|-|\n| 8 | 384 | 512 |\n", FIRST, []),
        ("m,n,k\n8,384,512\n#1,2,3\n", FIRST, ["skipped line 3 (commented out)"]),
        ("m,n_out,k\n8,384,512\n", (8, 512), ["ignored the column 'n_out'"]),
        ("m,n (x1024),k\n8,4,512\n", (8, 512), ["ignored the column 'n (x1024)'"]),
        (",m,n,n (padded),k\n0,8,384,400,512\n", FIRST, ["ignored the columns '#1', 'n (padded)'"]),
        (
            "m,n,k,DType\n8,384,512,fp16\n",
            FIRST,
            ["ignored the column 'DType'; --set dtype=VALUE sets that for every shape"],
        ),
        ('{"m": 8, "k": 512, "tags": ["a"]}', (8, 512), ["ignored the column 'tags'"]),
        (
            '{"shapes": [{"m": 8, "k": 512}], "decode": [{"m": 1, "k": 512}]}',
            (8, 512),
            ["read 'shapes', and ignored 'decode'"],
        ),
    ],
)
def test_what_is_not_read_is_named(read, text, shape, said):
    assert read(text) == ([shape], said)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('m,n,k,x\n8,384,512,"a\n40,640,256,b\n', "line 2 opens a quote"),
        ('m,n,k,x\n1,1,1,\n8,384,512,"a\n40,640,256,b"\n2,2,2,\n', "line 3 opens a quote"),
        ('x,m,n,k\n"a,8,384,512\n"b",40,640,256\n', "line 2 opens a quote"),
        ('m,n,k\n# old,"slow\n8,384,512\n', "line 2 opens a quote"),
        ('m\tn\tk\t"x\n8\t384\t512\n', "line 1 opens a quote"),
        ("m,n,k,x\n8,384,512,a\n2,048,640,256\n", "line 3 has 2,048, which may be one size"),
        ("m,n,k\n8,4,096\n", "line 2 has 4,096"),
        ("m n k\n8 4 096\n", "line 2 has 4 096"),
        ("m,n,k,x\n8,384,1,024\n", "line 2 has 1,024"),
        ("m,n,k,x\n8,384,512,a\n1,536,640,256\n", "line 3 has 1,536"),
        ("m,n,k,x\n8,384,512\n8,4096,14,336\n", "line 3 has 14,336"),
    ],
)
def test_a_row_with_two_readings_is_refused_by_its_line(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
