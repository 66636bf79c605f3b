import re

from examples import denoise


def test_every_precision_takes_noise_out_of_a_stream(monkeypatch, capsys):
    options = ["--batches", "100", "--frames", "300", "--width", "32"]
    monkeypatch.setattr("sys.argv", ["denoise.py", *options])
    denoise.main()
    given, *cleaned = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert len(cleaned) == 3 and min(cleaned) > given + 3 and max(cleaned) - min(cleaned) < 0.1
