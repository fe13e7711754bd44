"""Count the launches, bytes, FLOPs and blocking copies of the CUDA path. It needs neither a GPU nor weights."""

import argparse
import json

from bench.architectures import ARCHITECTURES, architecture, model_config
from bench.ledger.ledger import ledger
from bench.ledger.tables import by_op, summary
from binac_fast.errors import UserError


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.ledger", description=__doc__)
    parser.add_argument("model", help=f"a folder with a config.json, or an alias; offline: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--json", action="store_true", help="print JSON, with every op of both sides")
    parser.add_argument("--quick", action="store_true", help="leave out the peer and the whole step")
    parser.add_argument("--general", action="store_true", help="count the general decoder, even for a packed family")
    options = parser.parse_args(arguments)
    try:
        config = model_config(options.model)
        spec = architecture(config, options.general)
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    result = ledger(config, spec, peer=not options.quick, step=not options.quick)
    print(json.dumps(result, indent=2) if options.json else f"{by_op(result)}\n\n{summary(result)}")


if __name__ == "__main__":
    main()
