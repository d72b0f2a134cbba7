import html
import json
import re
import subprocess

import pytest

from tests.tasks.images.report.pages import image_report
from tests.tasks.images.review.browser import CHROMIUM, FLAGS

# The report allows no scripts, so a page around it measures it in a wide and a narrow frame.
FRAMES = """
<iframe src="report.html" width="1300"></iframe><iframe src="report.html" width="360"></iframe>
<script>
onload = () => document.body.innerText = JSON.stringify(Array.from(frames, ({document: page}) => ({
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  images: [...page.images].filter(image => image.naturalWidth > 0).length,
  broken: [...page.images].filter(image => image.naturalWidth == 0).length,
  injected: page.querySelector("#injected") != null,
  curve: page.querySelector("polyline").getBoundingClientRect().width,
  cell: page.querySelector(".matrix td").getBoundingClientRect().width,
})))
</script>
"""


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_200_classes_fit_a_wide_and_a_narrow_window(tmp_path):
    frames = image_report(tmp_path / "run", 200).with_name("frames.html")
    report = frames.with_name("report.html").read_text()
    assert "default-src 'none'" in report and "<script" not in report and "script-src" not in report
    frames.write_text(FRAMES)
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command.append("--allow-file-access-from-files")
    dom = subprocess.run(
        [*command, frames.as_uri()], capture_output=True, text=True, timeout=120, check=True
    ).stdout
    wide, narrow = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    for view in (wide, narrow):
        assert (view["overflow"], view["broken"], view["injected"]) == (0, 0, False)
        assert view["images"] == 24 + 1 + 24  # mistakes, the map, augmentation
        assert view["curve"] > 200
        assert view["cell"] >= 20
