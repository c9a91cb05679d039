"""The tables of the results store, and the migration of each earlier format."""

VERSION = 3
APPLICATION_ID = int.from_bytes(b"spmg")

_RUNS = """CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    started TEXT NOT NULL,      -- ISO 8601, UTC
    model TEXT NOT NULL,
    setup TEXT NOT NULL,        -- JSON: the compiler, target, flags, device and timer
    dispatches TEXT NOT NULL,   -- JSON: for each dispatch, its name, kind, calls, keys, default config and generators
    result TEXT,                -- JSON: what `tune --json` printed, or NULL if the run did not end
    environment TEXT,           -- JSON: what else can make a config fail: specmgr, assembler, driver and memory
    chip TEXT,                  -- JSON: the chip's limits and instructions, and what the device says of itself
    peaks TEXT                  -- JSON: the rates that the probes reached
)"""

_TRIALS = (
    """CREATE TABLE trials (        -- Rows are only added, so a config that is tried again has several.
    id INTEGER PRIMARY KEY,
    dispatch_key TEXT NOT NULL, -- a hash of the dispatch, and of all the settings that can change its results
    family_key TEXT NOT NULL,   -- the same, for all dispatches that differ only in size
    config_key TEXT NOT NULL,
    run INTEGER NOT NULL REFERENCES runs,
    elapsed_s REAL NOT NULL,    -- since its run started
    generator TEXT NOT NULL,
    generator_version TEXT NOT NULL,
    config TEXT NOT NULL,       -- as its generator spells it; empty for the baseline
    knobs TEXT NOT NULL,        -- JSON
    status TEXT NOT NULL,
    median_us REAL,
    samples INTEGER NOT NULL,
    registers INTEGER,
    spill_bytes INTEGER,
    shared_bytes INTEGER,
    message TEXT NOT NULL,
    compile_s REAL NOT NULL,
    device TEXT NOT NULL,
    limit_s REAL,
    default_us REAL,            -- the default's time in the same run
    transient INTEGER NOT NULL  -- whether the failure may be the fault of the machine or of specmgr
)""",
    "CREATE INDEX trials_by_dispatch ON trials (dispatch_key)",
    "CREATE INDEX trials_by_family ON trials (family_key, median_us)",
)

_SINCE_FORMAT_2 = (
    """CREATE TABLE dispatches (
    key TEXT PRIMARY KEY,
    repaired_key TEXT NOT NULL, -- the key of its trials where a repair stands in for the default
    run INTEGER NOT NULL REFERENCES runs, -- the first that had it, which describes the chip
    kind TEXT NOT NULL,
    description TEXT NOT NULL   -- JSON: its ops, root, work, default knobs, and timed sizes with their weights
) WITHOUT ROWID""",
    """CREATE TABLE winners (       -- The configs that clearly beat the default in a race.
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs,
    dispatch_key TEXT NOT NULL,
    config_key TEXT NOT NULL,
    spec TEXT NOT NULL,         -- a spec with only its rule
    default_us REAL NOT NULL,
    tuned_us REAL NOT NULL,
    validated INTEGER NOT NULL  -- whether the rule went into the run's spec
)""",
    """CREATE TABLE variants (      -- The lowerings of a run.
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs,
    flags TEXT NOT NULL,        -- JSON: what it adds to the run's flags, in order
    dispatches TEXT NOT NULL,   -- JSON: the calls of each dispatch, by its key
    status TEXT NOT NULL        -- the whole model's verdict or, for a variant that was not chosen, why not
)""",
    """CREATE TABLE sizes (         -- A variant's times for the whole model: a row for each size or call, in order.
    id INTEGER PRIMARY KEY,
    variant INTEGER NOT NULL REFERENCES variants,
    shapes TEXT NOT NULL,       -- JSON: the shapes of the arguments, by function
    weight REAL NOT NULL,       -- how much the row counts in one run of the model
    untuned_us REAL,
    tuned_us REAL
)""",
)

CREATE = (
    *(_RUNS, *_TRIALS, *_SINCE_FORMAT_2),
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)

MIGRATIONS = {
    1: (
        *(f"ALTER TABLE runs ADD COLUMN {name} TEXT" for name in ("environment", "chip", "peaks")),
        "ALTER TABLE trials ADD COLUMN default_us REAL",
        "ALTER TABLE trials ADD COLUMN transient INTEGER NOT NULL DEFAULT 0",
        # Format 1 kept one time of the default for each dispatch, and ranked all its trials against that.
        """UPDATE trials SET default_us = (SELECT median_us FROM trials AS own_default
        WHERE own_default.dispatch_key = trials.dispatch_key AND own_default.compilation_info = '')""",
        *_SINCE_FORMAT_2,
    ),
    2: (
        "DROP INDEX IF EXISTS trials_by_dispatch",
        "DROP INDEX trials_by_family",
        "ALTER TABLE trials RENAME TO old_trials",
        *_TRIALS,
        # All configs were IREE's, with the attributes of other ops in a list of their own.
        """INSERT INTO trials SELECT old.id, dispatch_key, family_key, config_key, run, elapsed_s, 'iree',
        IFNULL((SELECT json_extract(setup, '$.compiler') FROM runs WHERE id = run AND json_valid(setup)), ''),
        compilation_info || IFNULL((SELECT group_concat(char(10) || 'op ' || json_extract(value, '$[0]') || ': '
            || json_extract(value, '$[1]') || ' = ' || json_extract(value, '$[2]'), '')
            FROM json_each(annotations)), ''),
        knobs, status, median_us, samples, registers, spill_bytes, shared_bytes, message, compile_s, device, limit_s,
        default_us, transient FROM old_trials AS old""",
        "DROP TABLE old_trials",
    ),
}
"""By a format, the statements that turn it into the next."""
