from cycletrain.cli.main import main

raise SystemExit(main())
