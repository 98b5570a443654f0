from tests.tasks.command.conftest import copies, overlay, overlay_obstacle, way  # noqa: F401
