from marlkit.cli.main import main

raise SystemExit(main())
