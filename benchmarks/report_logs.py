"""Writes the figures of `python benchmarks/speed.py large_logs` into docs/results.md."""

import harness
from pages import fill, number, table

CASES = {
    "frames_npz": "Frames, from `save`",
    "frames_hdf5": "Frames, HDF5 by episode",
    "lists_npz": "Lists, from `save`",
    "lists_parquet": "Lists, Parquet",
    "steps_npz": "Small steps, flat npz",
    "steps_csv": "Small steps, CSV",
}


def large_logs() -> str:
    found, rows = harness.load("speed/large_logs"), []
    for name, label in CASES.items():
        small, large = sizes = found[name]
        rows.append(
            [
                label,
                " and ".join(number(size["data_mb"]) for size in sizes),
                " and ".join(f"{size['cpu_seconds']:.2f}" for size in sizes),
                f"{large['cpu_seconds'] / small['cpu_seconds']:.1f} times",
                " and ".join(f"{size['mb'] / size['data_mb']:.2f}" for size in sizes),
            ]
        )
    mapped, batches = found["memory_map"], found["batches"]
    usual = max(width for _, _, width in batches["usual"])
    beside_outlier = max(width for count, _, width in batches["outlier"] if count > 1)
    return (
        f"{table('Log|Data, MB|CPU seconds|Time grows|Peak memory over data', rows)}\n\n"
        f"Loading, splitting and an epoch of BC on a memory map of {number(mapped['data_mb'])} MB allocate "
        f"at most {number(mapped['mb'])} MB in\nNumPy and Python. "
        "On 20,000 lists of 3 items, BC's batches have "
        f"{usual} item slots for each step. With one\nlist of 10,000 among them they have {beside_outlier}, "
        "apart from that list's own update."
    )


if __name__ == "__main__":
    fill("results.md", large_logs)
