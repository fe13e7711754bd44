from binac_fast.tasks.tables import TableTask as Layout, require_unanswered  # noqa  # BRIDGE
