"""The real `datasets` library, with Hub ids pointing at local folders."""

from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import yaml


class LocalHub:
    def __init__(self, root, monkeypatch):
        self.root = root
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", root / "cache")
        self.online = True
        for function in ("load_dataset_builder", "load_dataset"):
            monkeypatch.setattr(datasets, function, partial(self._call, getattr(datasets, function)))

    def _call(self, function, path, name, **options):
        path = str(self.root / "hub" / path) if self.online else path
        return function(path, name, cache_dir=str(self.root / "cache"), **options)

    def disconnect(self, repository):
        """From now on ids reach `datasets` as they are, offline. The cache gets the name that a real download has."""
        self.online = False
        (self.root / "cache" / repository.partition("/")[2]).rename(
            self.root / "cache" / repository.replace("/", "___")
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
