PRAGMA application_id = 1936747879;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        started TEXT NOT NULL,      -- ISO 8601, UTC
        model TEXT NOT NULL,
        setup TEXT NOT NULL,        -- JSON: all but the dispatch and the config that can change a result
        dispatches TEXT NOT NULL,   -- JSON: for each dispatch, its name, kind, calls, key and default config
        result TEXT                 -- JSON: what `tune --json` printed, or NULL if the run did not end
    );
INSERT INTO "runs" VALUES(1,'2026-12-25T13:31:37+00:00','model.mlir','{"compiler": "3.14.0rc20261115", "target": "gfx942", "arch": "gfx942", "flags": ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"], "device": null, "timing": null}','[{"name": "main_dispatch_0_matmul_128x128x128_f16xf16xf32", "kind": "contraction", "calls": 1, "key": "c6b9459639c6be11c7f1cff9d9032492", "default": "#iree_codegen.compilation_info<lowering_config = #iree_gpu.lowering_config<{mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1], reduction = [0, 0, 8], subgroup = [2, 4, 0], workgroup = [64, 128, 0]}>, translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [256, 1, 1] subgroup_size = 64, {gpu_pipeline_options = #iree_gpu.pipeline_options<prefetch_num_stages = 2, no_reduce_shared_memory_bank_conflicts = false, use_igemm_convolution = false>}>>"}]','{"spec": null, "command": null, "target": "gfx942", "device": null, "elapsed_s": 2.170451411000613, "search": {"requested": "guided", "effective": "guided"}, "model": {"baseline_us": null, "tuned_us": null, "speedup": null, "verdict": "not_run"}, "dispatches": [{"name": "main_dispatch_0_matmul_128x128x128_f16xf16xf32", "kind": "contraction", "calls": 1, "outcome": "not_run", "reason": null, "space_size": 253831, "baseline_us": null, "best_us": null, "config": null, "reused": 0, "trials": {"compiled": 2, "duplicate": 1}, "registers": [69, 81], "spill_bytes": [0, 0]}], "warnings": [], "interrupted": false, "run": 1}');
CREATE TABLE trials (
        id INTEGER PRIMARY KEY,
        dispatch_key TEXT NOT NULL, -- a hash of the setup and the dispatch's fingerprint
        family_key TEXT NOT NULL,   -- the same, for all dispatches that differ only in size
        config_key TEXT NOT NULL,
        run INTEGER NOT NULL REFERENCES runs,
        elapsed_s REAL NOT NULL,    -- since its run started
        compilation_info TEXT NOT NULL, -- empty for the compiler's default
        annotations TEXT NOT NULL,  -- JSON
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
        UNIQUE (dispatch_key, config_key)
    );
INSERT INTO "trials" VALUES(1,'c6b9459639c6be11c7f1cff9d9032492','16380dbde70020f3beb4c67ef9e0937a','055539df4a0b804c58caf46c0cd2941a',1,1.77215130900003714486e+00,'','[]','{}','compiled',NULL,0,69,0,50688,'',3.2291988700035290094e-01,'',NULL);
INSERT INTO "trials" VALUES(2,'c6b9459639c6be11c7f1cff9d9032492','16380dbde70020f3beb4c67ef9e0937a','3614441256c645953758fdbcc2bb25d3',1,2.00378559799992217449e+00,'#iree_codegen.compilation_info<lowering_config = #iree_gpu.lowering_config<{mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1], reduction = [0, 0, 8], subgroup = [2, 4, 0], workgroup = [64, 128, 0]}>, translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [256, 1, 1] subgroup_size = 64, {gpu_pipeline_options = #iree_gpu.pipeline_options<prefetch_num_stages = 2>}>>','[]','{"pipeline": "TileAndFuse", "reduction": [0, 0, 8], "subgroup": [2, 4, 0], "threads": 256, "subgroup_size": 64, "mma_kind": "MFMA_F32_16x16x16_F16", "workgroup": [64, 128, 0], "promote_operands": [0, 1], "prefetch": 2}','duplicate',NULL,0,69,0,50688,'',2.31385414999749627895e-01,'',NULL);
INSERT INTO "trials" VALUES(3,'c6b9459639c6be11c7f1cff9d9032492','16380dbde70020f3beb4c67ef9e0937a','28e241d657f32c0d1444e8a83a3f9208',1,2.1681370890000835061e+00,'#iree_codegen.compilation_info<lowering_config = #iree_gpu.lowering_config<{mma_kind = #iree_gpu.virtual_mma_layout<VMFMA_F32_32x32x16_F16>, promote_operands = [0, 1], reduction = [0, 0, 128], subgroup_basis = [[1, 1, 1], [0, 1, 2]], workgroup = [32, 32, 0]}>, translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute> workgroup_size = [64, 1, 1] subgroup_size = 64, {gpu_pipeline_options = #iree_gpu.pipeline_options<prefetch_num_stages = 2>}>>','[]','{"pipeline": "VectorDistribute", "reduction": [0, 0, 128], "subgroup_basis": [1, 1, 1], "threads": 64, "subgroup_size": 64, "mma_kind": "VMFMA_F32_32x32x16_F16", "workgroup": [32, 32, 0], "promote_operands": [0, 1], "prefetch": 2}','compiled',NULL,0,81,0,17664,'',1.64123364000261062756e-01,'',NULL);
CREATE INDEX trials_by_family ON trials (family_key, median_us);
COMMIT;
