"""The `warpdecode` command, and `python -m warpdecode`."""

import os
import signal


def main() -> None:
    if os.getpid() == 1:  # In a container, Linux drops a SIGTERM for which there is no handler yet.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    from warpdecode.cli.main import main as run

    run()


if __name__ == "__main__":
    main()
