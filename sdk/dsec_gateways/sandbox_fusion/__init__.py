"""SandboxFusion's `/run_code`, on function calls."""
