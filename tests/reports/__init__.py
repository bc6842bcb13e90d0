import re


def all_pages(folder):
    """The summary, and then each page that it links to."""
    summary = (folder / "report.md").read_text()
    linked = dict.fromkeys(re.findall(r"\]\((pages/[^)]*)\)", summary))
    return "\n".join([summary, *((folder / name).read_text() for name in linked)])
