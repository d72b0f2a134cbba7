"""What a user types after `onward train`, and what becomes of it."""

from onward.config.compose import compose
from onward.config.request import Request

AWKWARD_PATHS = [
    *("a=b", "my photos", "a,b", "[x] (1) & {y}", "фото/猫"),
    *("${oc.env:HOME}", r"a\${b}", "'q'", "007"),
]


def composed(*words):
    return compose(Request.parse(["train", *words]))


def assert_refused(onward, words, said):
    output = onward("train", *words, status=2).output
    assert said in output, output
    assert output.count("Error:") == output.count("Fix:") == 1, output
    assert "Traceback" not in output, output
    assert not list(onward.cwd.glob("runs/*"))
