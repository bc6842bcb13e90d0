from narrowbench.matrix.execution.worker import last_words, read_log


def test_the_profilers_marks_neither_fill_a_log_nor_pass_for_a_cause(tmp_path):
    mark = "USDT:2026-01-02 03:04:05 7:7 Handler.cpp:39] profiler_{}\n"
    error = "ERROR:2026-01-02 03:04:05 7:7 Cupti.cpp:56] no permission\n"
    (tmp_path / "log").write_text(mark.format("start") + error + mark.format("stop"))
    assert read_log(tmp_path / "log") == error
    assert last_words(read_log(tmp_path / "log")).endswith("no permission")
