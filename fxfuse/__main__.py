from fxfuse.cli import main

raise SystemExit(main())
