"""`python -m kseq` is the `kseq` command."""

from kseq.export.cli import main

raise SystemExit(main())
