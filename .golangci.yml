version: "2"
run:
  tests: true
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocognit
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
    - wastedassign
  settings:
    # Imports go down the diagram in docs/design.md. A name that ends in $ is one package, and any other a tree.
    depguard:
      rules:
        internal:
          files: ["${config-path}/internal/**", "!${config-path}/internal/testdev/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/tracker, desc: it is above this package }
            - { pkg: github.com/residency/residency/task, desc: it is above this package }
            - { pkg: github.com/residency/residency/share, desc: it is above this package }
            - { pkg: github.com/residency/residency/inspect, desc: it is above this package }
        tracker:
          files: ["${config-path}/tracker/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/task, desc: it is above this package }
            - { pkg: github.com/residency/residency/share, desc: it is above this package }
            - { pkg: github.com/residency/residency/inspect, desc: it is above this package }
            - { pkg: github.com/residency/residency/internal/engine/copier, desc: only the engine copies }
            - { pkg: github.com/residency/residency/internal/engine/room, desc: only the engine makes room }
        engine:
          files: ["${config-path}/internal/engine/*.go", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/internal/engine/gate, desc: it belongs to coherence }
            - { pkg: github.com/residency/residency/internal/engine/validity, desc: it belongs to coherence }
            - { pkg: github.com/residency/residency/internal/engine/slots, desc: it belongs to coherence }
            - { pkg: github.com/residency/residency/internal/engine/ranking, desc: it belongs to room }
            - { pkg: github.com/residency/residency/internal/engine/queue, desc: it belongs to room and coherence }
        coherence:
          files: ["${config-path}/internal/engine/coherence/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/internal/engine$, desc: it is above this package }
        room:
          files: ["${config-path}/internal/engine/room/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/internal/engine$, desc: it is above this package }
            - { pkg: github.com/residency/residency/internal/engine/coherence, desc: a room knows no buffer }
            - { pkg: github.com/residency/residency/internal/engine/copier, desc: a room copies nothing }
            - { pkg: github.com/residency/residency/internal/transfer, desc: a room copies nothing }
        copier:
          files: ["${config-path}/internal/engine/copier/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/internal/engine$, desc: it is above this package }
            - { pkg: github.com/residency/residency/internal/engine/coherence, desc: the copier makes no replica }
            - { pkg: github.com/residency/residency/internal/engine/room, desc: the copier evicts nothing }
            - { pkg: github.com/residency/residency/internal/alloc, desc: the copier takes no room }
        compress:
          files: ["${config-path}/compress/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/internal, desc: it shows that the exported API is enough }
        plain-data-of-tasks:
          files: ["${config-path}/task/internal/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/task$, desc: it is above this package }
            - { pkg: github.com/residency/residency/tracker, desc: it knows no lease }
            - { pkg: github.com/residency/residency/internal/engine, desc: it knows no lease }
        backends:
          files: ["${config-path}/clmem/**", "${config-path}/cumem/**", "${config-path}/device/**", "${config-path}/pool/**", "${config-path}/evict/**", "${config-path}/region/**", "!$test"]
          deny:
            - { pkg: github.com/residency/residency/tracker, desc: it is above this package }
            - { pkg: github.com/residency/residency/task, desc: it is above this package }
            - { pkg: github.com/residency/residency/internal/engine, desc: it is above this package }
    gocognit:
      min-complexity: 30
    nolintlint:
      require-explanation: true
      require-specific: true
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable:
    - gofmt
