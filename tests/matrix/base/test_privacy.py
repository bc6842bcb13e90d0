import pytest

from narrowbench.matrix.base.privacy import scrub


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/A Name/env/lib/site-packages/vllm/ops.py"', 'File "<site>/vllm/ops.py"'),
        ("cannot write /home/A Name", "cannot write /<home>"),
        ("nvcc -I/scratch/team/include /data/k.cu", "nvcc -I<path>/include <path>/k.cu"),
        ("PATH=/opt/a/bin:/srv/b/bin", "PATH=<path>/bin:<path>/bin"),
        ("GET https://me:secret@index.example/simple/x", "GET https://<host>/simple/x"),
        ("file:///srv/team/wheels/a.whl", "file://<path>/a.whl"),
        ("node7.example:123 node7 node70", "<host>:123 <host> node70"),
        ("torchinductor_aname of aname", "torchinductor_<user> of <user>"),
        ("GPU-0123abcd-1111-2222 fell off", "GPU-<uuid> fell off"),
        ("vllm/deepgemm: 3 / 4 and/or 5 GB/s", "vllm/deepgemm: 3 / 4 and/or 5 GB/s"),
    ],
)
def test_names_and_paths_are_removed_and_the_rest_is_kept(monkeypatch, text, expected):
    monkeypatch.setenv("HOME", "/home/A Name")
    monkeypatch.setenv("LOGNAME", "aname")
    monkeypatch.setattr("socket.gethostname", lambda: "node7.example")
    assert scrub(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pool(host='pkgs.corp', port=8443)", "Pool(host='<index>', port=8443)"),
        ("retries with url: /t0ken/simple/torch/", "retries with url: <index>/torch/"),
        ("at https://me:pw@pkgs.corp:8443/t0ken/simple/torch/", "at https://<host>/torch/"),
        ("mypkgs.corp and pkgs.corporate", "mypkgs.corp and pkgs.corporate"),
    ],
)
def test_a_private_index_is_removed_in_each_form(monkeypatch, text, expected):
    monkeypatch.setenv("NARROWBENCH_INDEX_URL", "https://me:pw@pkgs.corp:8443/t0ken/simple/")
    assert scrub(text) == expected
