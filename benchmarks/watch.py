"""The memory and time of `pydsse watch` as a real process, while a long series arrives file by file.

python benchmarks/watch.py ieee123 --days 120 --file-steps 96
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import psutil

import pydsse

STEPS_A_DAY = 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feeder")
    parser.add_argument("--days", type=int, default=120)
    parser.add_argument("--file-steps", type=int, default=STEPS_A_DAY, help="in each live file")
    parser.add_argument("--shown", type=int, default=12, help="rows of figures")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "in")
        folder.mkdir()
        data = pydsse.generate(
            given.feeder, steps=given.days * STEPS_A_DAY, controls="frozen", out=Path(scratch, "data")
        )
        readings = pd.read_parquet(data.path / "readings.parquet").set_index("time")
        late = readings.filter(like=":load.")
        live = readings.drop(columns=late.columns)
        command = [sys.executable, "-c", "from pydsse.cli.main import main; main()", "watch", given.feeder]
        command += [str(folder), "--out", str(Path(scratch, "out")), "--patience", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as watcher:
            process = psutil.Process(watcher.pid)

            def hand_over(name: str, table: pd.DataFrame) -> None:
                table.to_parquet(folder / ".next")
                (folder / ".next").rename(folder / name)
                if not any(f"took {folder / name}" in line for line in watcher.stderr or ()):
                    sys.exit("the watcher ended")

            print("day  resident [MB]  CPU since the last row [s]")
            spent = 0.0
            for day in range(1, given.days + 1):
                today = slice((day - 1) * STEPS_A_DAY, day * STEPS_A_DAY)
                for first in range(today.start, today.stop, given.file_steps):
                    hand_over(
                        f"live-{first}.parquet", live[first : min(first + given.file_steps, today.stop)]
                    )
                hand_over(f"meters-{day}.parquet", late[today])
                if day % max(given.days // given.shown, 1) == 0:
                    before, spent = spent, sum(process.cpu_times()[:2])
                    print(
                        f"{day:3}  {process.memory_info().rss / 1e6:13.0f}  {spent - before:26.1f}",
                        flush=True,
                    )
            watcher.terminate()


if __name__ == "__main__":
    main()
