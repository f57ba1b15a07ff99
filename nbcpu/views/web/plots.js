// Builds the Bokeh document of a frame from its payload. plots.py joins this, profile.js and search.js in one scope.
// Users' text goes only where Bokeh takes it literally: titles and label overrides would read $$ as TeX.
const models = Bokeh.require("models/index")
const {Document} = Bokeh.require("document/index")
const {add_document_standalone} = Bokeh.require("embed/standalone")
const FONT = "system-ui, sans-serif"
const value = (constant) => ({value: constant})
const field = (name) => ({field: name})
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16))
let theme, sizes

// The colour behind the frame tells a dark page from a light one, in any front end.
function readTheme(colours) {
  const style = (element) => element.ownerDocument.defaultView.getComputedStyle(element)
  let paper = null
  for (let element = frameElement; element && !paper; element = element.parentElement) {
    const parts = style(element).backgroundColor.match(/[\d.]+/g)?.map(Number)
    if (parts && (parts[3] ?? 1) > 0.5) paper = parts.slice(0, 3)
  }
  // VS Code and Colab paint it outside the page, so there the colour of the text has to tell.
  const text = frameElement ? style(frameElement).color.match(/[\d.]+/g).map(Number) : [0, 0, 0]
  paper ??= text[0] + text[1] + text[2] < 384 ? [255, 255, 255] : [31, 31, 31]
  const dark = paper[0] + paper[1] + paper[2] < 384
  const palette = Object.entries(colours).map(([name, pair]) => [name, pair[Number(dark)]])
  return {...Object.fromEntries(palette), dark, paper: `rgb(${paper})`, ink: dark ? "#dddddd" : "#333333"}
}

function element(tag, style, ...children) {
  const made = document.createElement(tag)
  made.style.cssText = style
  made.append(...children)
  return made
}

const SIGNS = {square: "■", circle: "●", triangle: "▲", dash: "╌", hollow: "○"}

function heading(place, title, legend, size = 12) {
  const entries = legend.map(([colour, shape, label]) => element("span", "margin-right:12px",
    element("span", `color:${theme[colour]};font-size:13px;margin-right:4px`, SIGNS[shape]), label))
  return element("div", `position:absolute;${place};line-height:20px;white-space:nowrap;pointer-events:none`,
    ...(title ? [element("b", `font-size:${size}px;font-weight:600;margin-right:16px`, title)] : []), ...entries)
}

function figure(options) {
  return new models.Plot({
    sizing_mode: "stretch_width", toolbar_location: null, title: null, min_border: 0,
    // Without a background, Bokeh strokes the last paint's path again along with the outline.
    background_fill_color: theme.paper, border_fill_color: null,
    outline_line_color: theme.ink, outline_line_alpha: 0.25, ...options,
  })
}

function axis(plot, side, options) {
  const made = new models.LinearAxis({
    axis_line_color: null, minor_tick_line_color: null, major_tick_in: 0, major_tick_out: 3,
    major_tick_line_color: theme.ink, major_tick_line_alpha: 0.3, major_label_standoff: 3,
    major_label_text_color: theme.ink, major_label_text_font: FONT, major_label_text_font_size: "11px", ...options,
  })
  plot.add_layout(made, side)
  return made
}

function fixedTicks(pairs) {
  const ticks = pairs.map(([at]) => at), labels = pairs.map(([, label]) => label)
  return {
    ticker: new models.FixedTicker({ticks}),
    formatter: new models.CustomJSTickFormatter({args: {at: ticks, labels}, code: "return labels[at.indexOf(tick)]"}),
  }
}

const glyph = (plot, made, data) => plot.add_glyph(made, new models.ColumnDataSource({data}))

function rule(plot, location, dimension, options) {
  plot.add_layout(new models.Span({location, dimension, line_color: theme.ink, ...options}))
}

function hover(plot, renderer, describe) {
  const tooltips = (_, vars) => element("div", `font:11px/1.4 ${FONT};color:#222;white-space:nowrap`,
    ...describe(vars).filter(Boolean).map((line, index) => element("div", index ? "" : "font-weight:600", line)))
  plot.add_tools(new models.HoverTool({renderers: [renderer], tooltips, point_policy: "follow_mouse"}))
}

const ruler = document.createElement("canvas").getContext("2d")
ruler.font = `11px ${FONT}`
const widthOf = (text) => ruler.measureText(text).width

function fitted(label, width) {
  while (label.length > 2 && widthOf(label) > width) label = `${label.slice(0, -2)}…`
  return label
}

async function draw(payload) {
  theme.tail = `${theme.ink}40`
  document.body.style.cssText = `background:${theme.paper};color:${theme.ink}`
  const {root, headings} = payload.scenes ? profile(payload) : tuning(payload)
  const holder = element("div", "position:absolute;top:0;width:100%", ...headings), plots = new Document()
  document.body.append(holder)
  plots.add_root(root)
  const views = await add_document_standalone(plots, holder)
  return () => {
    views.clear()
    holder.remove()
    Bokeh.documents.splice(Bokeh.documents.indexOf(plots), 1)
  }
}

async function show(payload) {
  sizes = payload.sizes
  theme = readTheme(payload.colours)
  let erase = await draw(payload)
  const follow = async () => {
    const now = readTheme(payload.colours)
    if (now.paper != theme.paper) {
      theme = now
      erase()
      erase = await draw(payload)
    }
    setTimeout(follow, 500)
  }
  follow()
}
