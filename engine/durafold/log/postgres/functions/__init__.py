"""What runs on the server, so that each step of an engine takes one round trip."""

PLANNED_ONCE = "LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan"
