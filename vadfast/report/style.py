"""The page's style sheet. Blue and orange stay apart for readers who are colour-blind."""

STYLE = """
:root { --ink: #1d2733; --soft: #5b6775; --rule: #e1e6eb; --wash: #f1f4f7; --blue: #2f6ea5; --pale: #a9c4dc;
  --orange: #cc5a14; print-color-adjust: exact; scroll-padding-top: 3.5rem }
body { max-width: 64rem; margin: 0 auto; padding: 1.5rem 1rem 3rem; background: #fff; color: var(--ink);
  font: 15px/1.5 system-ui, "Segoe UI", Helvetica, Arial, sans-serif }
h1 { margin: 0; font-size: 1.7rem }
h2 { margin: 2.4rem 0 .5rem; font-size: 1.25rem }
h3 { margin: 1.4rem 0 .3rem; font-size: 1rem }
p { max-width: 48rem; margin: .5rem 0; overflow-wrap: break-word }
nav { position: sticky; top: 0; z-index: 1; display: flex; flex-wrap: wrap; gap: .2rem 1.4rem;
  padding: .6rem 0; border-bottom: 1px solid var(--rule); background: #fff }
nav a { color: var(--blue); text-decoration: none }
.note { color: var(--soft); font-size: .87rem }
.aside { margin: 0; color: var(--soft); font-size: .75rem }
.warning { color: var(--orange) }
.facts, .figures { display: grid; gap: .8rem; margin: 1rem 0 }
.facts { grid-template-columns: repeat(auto-fit, minmax(8.5rem, 1fr)) }
.facts div { padding: .6rem .9rem; border-radius: 6px; background: var(--wash); color: var(--soft);
  font-size: .87rem }
.facts b { display: block; color: var(--ink); font-size: 1.4rem }
.figures { grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr)) }
figure { margin: 0; padding: .6rem .8rem; border: 1px solid var(--rule); border-radius: 6px;
  break-inside: avoid }
figcaption { margin-bottom: .4rem; overflow-wrap: anywhere }
figcaption .note { display: block }
.scroll { overflow-x: auto }
table { width: 100%; margin: .5rem 0; border-collapse: collapse; font-size: .87rem }
th, td { padding: .2rem .6rem; border-bottom: 1px solid var(--rule); text-align: left }
th { color: var(--soft); font-weight: 600; vertical-align: bottom }
tr > :first-child { padding-left: 0 }
.name { width: 22%; min-width: 7.5rem; overflow-wrap: anywhere }
.number { text-align: right; font-variant-numeric: tabular-nums }
td.number { white-space: nowrap }
.picture, .extra { width: 36% }
.legend span { margin-right: 1.2rem; font-size: .87rem; white-space: nowrap }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; background: var(--colour) }
svg { display: block; width: 100%; overflow: visible }
svg.cell { height: 12px }
svg.clipped { overflow: hidden }
svg.chart { max-width: 24rem }
.track, .strip { background: var(--wash) }
.strip path { stroke: var(--orange); stroke-width: 2; shape-rendering: crispEdges }
.observed, .band { --colour: var(--pale); fill: var(--colour) }
.imputed, .warning { --colour: var(--orange); fill: var(--colour) }
.model, .aim { fill: var(--blue) }
.outline { fill: none; stroke: var(--orange); stroke-width: 1.3 }
.line { fill: none; stroke: var(--blue); stroke-width: 1.3; stroke-linejoin: round }
.axis { stroke: var(--soft); stroke-width: .7 }
.rule { stroke: var(--rule); stroke-width: .7 }
text { fill: var(--soft); font-size: 10px }
text.small { font-size: 8.5px }
.middle { text-anchor: middle }
.end { text-anchor: end }
@media (max-width: 40rem) { .extra { display: none } .name { min-width: 6rem } table { font-size: .8rem }
  th, td { padding: .2rem .25rem } }
@media print, (max-width: 40rem) { nav { position: static } }
"""
