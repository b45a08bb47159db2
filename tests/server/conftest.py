from tests.inference.fixtures import capture_logs, indexed, indexed_dir, kitchen, kitchen_dir  # noqa: F401
