"""A watcher as a real process, and what its folder should hold."""

import json
import queue
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd

import pydsse

LONG = 300  # seconds, after which something is wrong


class Process:
    def __init__(self, *arguments):
        command = [sys.executable, "-c", "from pydsse.cli.main import main; main()", "watch"]
        self.popen = subprocess.Popen([*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
        self.log, self._lines = [], queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with self.popen.stderr as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(None)

    def says(self, *texts):
        """Waits until each has been in a further line, in any order."""
        missing = set(texts)
        while missing:
            line = self._lines.get(timeout=LONG)
            assert line, f"it ended without {missing}: {''.join(self.log)}"
            self.log.append(line)
            missing = {text for text in missing if text not in line}

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(LONG)

    def kill(self):
        self.popen.kill()
        self.popen.wait(LONG)


def summary(out="out"):
    return json.loads(Path(out, "summary.json").read_text(encoding="utf-8"))


def assert_as_estimated(subject, readings, out="out", **options):
    """The tables are those of one causal estimate from all the readings."""
    result = pydsse.estimate(subject, readings, causal=True, **options)
    suspects = pd.read_parquet(Path(out, "suspects"))
    assert sorted(suspects[["time", "channel"]].values.tolist()) == sorted(
        result.suspects[["time", "channel"]].values.tolist()
    )
    for table in ("voltages", "steps"):
        found, expected = pd.read_parquet(Path(out, table)), pydsse.to_frame(result, table)
        assert found["time"].tolist() == expected["time"].tolist()
        assert found.iloc[:, 1].tolist() == expected.iloc[:, 1].tolist()
        if table == "voltages":
            np.testing.assert_allclose(found["v"], expected["v"], rtol=1e-6)
            np.testing.assert_allclose(found["v_sigma"], expected["v_sigma"], rtol=1e-3)
    return result
