"""Many jobs from one command, under any of Hydra's launchers and sweepers."""
