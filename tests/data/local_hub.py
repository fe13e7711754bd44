"""The real `datasets` library, with Hub ids pointing at local folders."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import yaml


class LocalHub:
    def __init__(self, root, monkeypatch):
        self.root = root
        load = datasets.load_dataset_builder
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", root / "cache")
        monkeypatch.setattr(
            datasets,
            "load_dataset_builder",
            lambda path, name: load(str(root / "hub" / path), name, cache_dir=str(root / "cache")),
        )

    def publish(self, repository, configs, suffix="csv", **card):
        """`configs` is config -> split -> rows for a Parquet file, or the text of a file that ends in `suffix`."""
        folder = self.root / "hub" / repository
        folder.mkdir(parents=True)
        card["configs"] = []
        for config, splits in configs.items():
            files = []
            for split, content in splits.items():
                name = f"{config}-{split}.{suffix if isinstance(content, str) else 'parquet'}"
                if isinstance(content, str):
                    (folder / name).write_text(content)
                else:
                    pq.write_table(pa.Table.from_pylist(content), folder / name)
                files.append({"split": split, "path": name})
            card["configs"].append({"config_name": config, "data_files": files})
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
