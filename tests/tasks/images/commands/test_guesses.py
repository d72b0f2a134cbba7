import pytest


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("train epochs=10", "trainer.max_epochs=10"),
        ("train +epochs=10", "trainer.max_epochs=10"),
        ("train imgsz=224", "data.image_size=224"),
        ("doctor imgsz=224", "data.image_size=224"),
        ("train photos", "data.root=photos"),
        ("train data=photos", "data.root=photos"),
        ("train data=a(1)/b", "data.root='a(1)/b'"),
        ("train model=mobilenetv3_small_100", "model.name=timm/mobilenetv3_small_100"),
        ("train model=facebook/dinov2-base", "model.name=facebook/dinov2-base"),
        ("train model=resnet19", "Did you mean resnet18?"),
        ("train seed = 3", "Fix: Write key=value with no space"),
        ("predict photos", "input=photos"),
        ("export onnx", "format=onnx"),
        ("serve runs/mine", "ckpt_path=runs/mine"),
    ],
)
def test_a_first_guess_gets_the_right_fix(onward, tmp_path, words, fix):
    assert fix in onward(*words.split(), status=2).output
    assert not list(tmp_path.glob("*/*"))
