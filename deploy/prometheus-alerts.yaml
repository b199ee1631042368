# Example rules for a plant of sorters that are scraped as the job `seedline`.
groups:
  - name: seedline
    rules:
      - alert: SorterDown
        expr: up{job="seedline"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: SorterAborted
        expr: seedline_state == 9
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} has aborted, and needs a person to reset it."}
      - alert: SorterWaiting
        expr: seedline_alarm{reaction=~"hold|suspend|pause"} == 1
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} is not sorting: {{ $labels.alarm }}."}
      - alert: SorterWarning
        expr: seedline_alarm{reaction="warn"} == 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} warns: {{ $labels.alarm }}."}
      - alert: LotMayBeContaminated
        expr: seedline_lot_blind_seconds > 0
        labels: {severity: ticket}
        annotations: {summary: "Seed may have passed {{ $labels.instance }} unjudged. Read the lot's report."}
      - alert: RejectsMissed
        expr: >
          sum by (instance) (rate(seedline_seeds_total{fate="missed"}[10m]))
          > 0.001 * sum by (instance) (rate(seedline_seeds_total{fate="ejected"}[10m]))
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} misses more than one reject in a thousand."}
