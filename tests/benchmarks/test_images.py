from benchmarks.suites import images
from tests.support.vision import config_of


def test_the_suite_runs_on_a_tiny_shape(monkeypatch):
    for name, value in {"IMAGES": 2, "BATCH_IMAGES": 1, "NEW_TOKENS": 2, "SIZES": [(56, 84)]}.items():
        monkeypatch.setattr(images, name, value)
    shape = config_of("qwen2_5_vl") | {"image_token_id": 1, "dtype": "float32"}
    shape["vision_config"] |= {"patch_size": 14, "window_size": 56}
    rate, peer_rate, ratio = (figure.value for figure in images.run(shape, "cpu"))
    assert ratio == rate / peer_rate > 0
