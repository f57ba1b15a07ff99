// Builds the Bokeh document of a frame from its payload (see plots.py).
// Users' text goes only where Bokeh takes it literally: titles and label overrides would read $$ as TeX.
window.nbcpu = (() => {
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
    paper ??= [255, 255, 255]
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
      background_fill_color: null, border_fill_color: null,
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

  // ---- Profiles

  const clamp = (index, length) => Math.max(0, Math.min(length - 1, Math.floor(index)))
  const binAt = (scene, x) => clamp((x - scene.offset) / scene.step, scene.running.length)

  function moment(scene, x) {
    const time = x - scene.offset, line = scene.running[binAt(scene, x)]
    const marks = scene.marks.filter(([, start, end]) => start - scene.step / 2 <= time && time <= end + scene.step / 2)
    const doing = scene.tail !== null && x > scene.tail ? "after the end"
      : line > 0 ? `line ${line}${scene.sources[line] ? `: ${scene.sources[line]}` : ""}` : ""
    const labels = [...new Set(marks.map(([label]) => label))].slice(0, 3)
    return [`${x.toFixed(scene.step < 0.01 ? 3 : 2)} s`, ...labels, doing].filter(Boolean).join(" · ")
  }

  function panel(scene, shared, name, height, y_range, last, describe) {
    const plot = figure({
      name, x_range: shared.range, y_range, frame_height: height, min_border_top: sizes.heading,
      min_border_left: shared.left, min_border_right: 6, min_border_bottom: last ? sizes.axis : 0,
    })
    const [bottom, top] = [y_range.start, y_range.end]
    const whole = new models.Quad({
      left: field("left"), right: field("right"), bottom: value(bottom), top: value(top), fill_alpha: 0, line_color: null,
    })
    hover(plot, glyph(plot, whole, {left: [scene.offset], right: [scene.end]}),
      ({x, y}) => [...describe(x, y), moment(scene, x)])
    if (scene.tail !== null) {
      plot.add_layout(new models.BoxAnnotation({
        name: "tail", left: scene.tail, right: scene.end, fill_color: theme.ink, fill_alpha: 0.1, line_color: null,
        level: "underlay",
      }))
      rule(plot, scene.tail, "height", {line_dash: [3, 3], line_alpha: 0.7})
    }
    if (last) {
      const formatter = new models.CustomJSTickFormatter({code: "return `${+tick.toFixed(4)} s`"})
      axis(plot, "below", {formatter, ticker: new models.BasicTicker({desired_num_ticks: innerWidth < 600 ? 4 : 8})})
    }
    const zoom = new models.BoxZoomTool({dimensions: "width"}), pan = new models.PanTool({dimensions: "width"})
    const wheel = new models.WheelZoomTool({dimensions: "width", modifiers: {ctrl: true}, maintain_focus: false})
    plot.add_tools(zoom, pan, wheel, new models.ResetTool(),
      new models.CrosshairTool({overlay: shared.cursor}))
    plot.toolbar.setv({active_drag: zoom, active_scroll: wheel})
    return plot
  }

  function totalPanel(scene, shared, last) {
    const [, legend] = scene.heading
    const layers = legend.map(([colour, label]) => [colour, label, scene.stack[["work", "spin", "system"].indexOf(colour)]])
    const range = new models.Range1d({start: 0, end: scene.ceiling})
    const plot = panel(scene, shared, "total", sizes.total, range, last, (x) => {
      const bin = binAt(scene, x), sum = layers.reduce((cores, [, , values]) => cores + values[bin], 0)
      return [`${sum.toFixed(2)} of ${scene.capacity} cores${scene.peak ? `, at most ${scene.peak[bin]}` : ""}`,
        layers.map(([, label, values]) => `${label} ${values[bin].toFixed(2)}`).join(" · ")]
    })
    const twice = (values) => values.flatMap((each) => [each, each])
    const x = scene.running.flatMap((_, bin) => [bin, bin + 1]).map((edge) => scene.offset + edge * scene.step)
    let y1 = x.map(() => 0)
    for (const [colour, , values] of layers) {
      const y2 = twice(values).map((cores, index) => cores + y1[index])
      const area = new models.VArea({x: field("x"), y1: field("y1"), y2: field("y2"), fill_color: theme[colour]})
      glyph(plot, area, {x, y1, y2}).name = colour
      y1 = y2
    }
    rule(plot, scene.capacity, "width", {line_dash: [4, 4], line_alpha: 0.6})
    axis(plot, "left", fixedTicks(scene.levels))
    return plot
  }

  const percentAt = (layer, index) => 2 * (layer.charCodeAt(index) - 40)

  // A row's strength is its whole load, and its height is divided between the two colours.
  function heatImage(band, height) {
    const {columns, layers: [first, second]} = band, legend = band.heading[1]
    const [lower, upper] = [legend[0], legend.at(-1)].map(([name]) => channels(theme[name]))
      .map(([red, green, blue]) => red | green << 8 | blue << 16)
    const pixels = new Uint32Array(columns * height)
    let top = 0
    band.rows.forEach(([rowHeight], row) => {
      const filled = rowHeight - (rowHeight >= 8)
      for (let column = 0; column < columns; column++) {
        const part = percentAt(second, row * columns + column), load = part + percentAt(first, row * columns + column)
        if (!load) continue
        const alpha = Math.round(255 * Math.min(load / 100, 1) ** sizes.gamma) << 24
        const split = Math.round(filled * part / load)
        for (let y = 0; y < filled; y++) pixels[(height - 1 - top - y) * columns + column] = alpha | (y < split ? upper : lower)
      }
      top += rowHeight
    })
    return Bokeh.require("core/util/ndarray").ndarray(pixels, {dtype: "uint32", shape: [height, columns]})
  }

  function bandPanel(scene, shared, band, last) {
    const owners = band.rows.flatMap(([height], row) => Array(height).fill(row)), height = owners.length
    const plot = panel(scene, shared, band.kind, height, new models.Range1d({start: 0, end: height}), last, (x, y) => {
      const row = owners[clamp(height - y, height)], [, detail, both] = band.rows[row]
      const cell = row * band.columns + clamp(band.columns * (x - scene.offset) / (scene.end - scene.offset), band.columns)
      const shares = band.heading[1].slice(0, both ? 2 : 1)
        .map(([, label], layer) => `${label} ${percentAt(band.layers[layer], cell)}%`)
      return detail ? [detail, shares.join(" · ")] : []
    })
    const image = new models.ImageRGBA({
      image: field("image"), x: value(scene.offset), y: value(0), dw: value(scene.end - scene.offset), dh: value(height),
    })
    glyph(plot, image, {image: [heatImage(band, height)]}).name = band.kind
    for (const at of band.rules) rule(plot, height - at + 0.5, "width", {line_alpha: band.kind == "cores" ? 1 : 0.35})
    axis(plot, "left", fixedTicks(band.labels.map(([at, label]) => [height - at, fitted(label, shared.left - 12)])))
    return plot
  }

  const ruler = document.createElement("canvas").getContext("2d")
  ruler.font = `11px ${FONT}`
  const widthOf = (text) => ruler.measureText(text).width

  function fitted(label, width) {
    while (label.length > 2 && widthOf(label) > width) label = `${label.slice(0, -2)}…`
    return label
  }

  function profile({scenes}) {
    const end = Math.max(...scenes.map((scene) => scene.end))
    const labels = scenes.flatMap((scene) => [...scene.above, ...scene.below]).flatMap((band) => band.labels)
    const shared = {
      range: new models.Range1d({start: 0, end, bounds: [0, end], min_interval: Math.min(end, 4 * scenes[0].step)}),
      cursor: new models.Span({dimension: "height", line_color: theme.ink, line_alpha: 0.6}),
      left: Math.ceil(Math.min(170, 0.3 * innerWidth || 170, 14 + Math.max(30, ...labels.map(([, text]) => widthOf(text))))),
    }
    const plots = [], headings = []
    let top = 0
    for (const scene of scenes) {
      const bands = [...scene.above, null, ...scene.below]
      bands.forEach((band, index) => {
        const last = index == bands.length - 1
        const plot = band ? bandPanel(scene, shared, band, last) : totalPanel(scene, shared, last)
        if (index == 0 && scene.host) {
          headings.push(heading(`top:${top + 4}px;left:0`, `Host ${scene.host}`, [], 14))
          plot.min_border_top += sizes.heading
        }
        top += plot.min_border_top
        const [title, legend] = (band ?? scene).heading
        const entries = scene.above.includes(band) ? [] : legend.map(([colour, label]) => [colour, "square", label])
        if (!band && scene.capacity < scene.ceiling) entries.push(["line", "dash", "allowed"])
        if (!band && scene.tail !== null) entries.push(["tail", "square", "after the end"])
        headings.push(heading(`top:${top - 21}px;left:${innerWidth < 640 ? 0 : shared.left}px`, title, entries))
        top += plot.frame_height + plot.min_border_bottom
        plots.push(plot)
      })
    }
    const tools = ["BoxZoomTool", "PanTool", "WheelZoomTool", "ResetTool"].map((type) =>
      new models.ToolProxy({tools: plots.flatMap((plot) => plot.toolbar.tools.filter((tool) => tool.type == type))}))
    const toolbar = new models.Toolbar({
      tools, logo: null, active_drag: tools[0], active_scroll: tools[2],
      stylesheets: [`:host { background: none; border: 0; padding-top: ${sizes.heading}px } .bk-divider { display: none }`],
    })
    const root = new models.GridPlot({
      children: plots.map((plot, row) => [plot, row, 0]), toolbar, toolbar_location: "right", sizing_mode: "stretch_width",
    })
    return {root, headings}
  }

  // ---- Searches

  function chartPanel(chart) {
    const range = ([start, end]) => new models.Range1d({start, end})
    const plot = figure({
      name: chart.title, x_range: range(chart.x_range), y_range: range(chart.y_range), frame_height: chart.height,
      min_border_top: 2 * sizes.heading, min_border_bottom: sizes.axis, min_border_right: 20,
    })
    const labels = chart.y_ticks.map(([at, label]) => [at, fitted(label, innerWidth / 4)])
    plot.min_border_left = 16 + Math.ceil(Math.max(0, ...labels.map(([, label]) => widthOf(label))))
    const {ticker} = axis(plot, "left", fixedTicks(labels))
    axis(plot, "below", fixedTicks(chart.x_ticks))
    plot.add_layout(new models.Grid({dimension: 1, ticker, grid_line_color: theme.ink, grid_line_alpha: 0.1}))
    const place = {x: field("x"), y: field("y")}
    const columns = (points, readers) =>
      Object.fromEntries(Object.entries(readers).map(([name, read]) => [name, points.map(read)]))
    for (const {colour, dashed, points} of chart.curves) {
      const style = {line_color: theme[colour], line_width: dashed ? 1 : 2, line_dash: dashed ? [4, 4] : []}
      glyph(plot, new models.Line({...place, ...style}), columns(points, {x: ([x]) => x, y: ([, y]) => y}))
    }
    const readers = {
      x: (point) => point.x, y: (point) => point.y, shape: (point) => point.shape, role: (point) => point.role,
      colour: (point) => theme[point.colour], fill: (point) => point.filled ? theme[point.colour] : theme.paper,
      ...Object.fromEntries(["x0", "y0", "x1", "y1"].map((name, at) => [name, (point) => point.whisker[at]])),
    }
    const data = columns(chart.points, readers), line_color = field("colour")
    const ends = Object.fromEntries(["x0", "y0", "x1", "y1"].map((name) => [name, field(name)]))
    glyph(plot, new models.Segment({...ends, line_color}), data)
    const dots = new models.Scatter({...place, marker: field("shape"), size: value(9), fill_color: field("fill"), line_color})
    hover(plot, glyph(plot, dots, data), ({index}) => chart.points[index].tooltip)
    for (const point of chart.points.filter((each) => each.role)) {
      const leftwards = point.x > 0.25 * chart.x_range[0] + 0.75 * chart.x_range[1], one = columns([point], readers)
      glyph(plot, new models.Scatter({...place, size: value(18), fill_color: null, line_color: theme.ink}), one)
      glyph(plot, new models.Text({
        ...place, text: field("role"), x_offset: value(leftwards ? -12 : 12), y_offset: value(point.role == "best" ? 18 : -3),
        text_font: value(FONT),
        text_align: value(leftwards ? "right" : "left"), text_color: theme.ink, text_font_size: value("11px"),
      }), one)
    }
    return plot
  }

  function tuning({charts}) {
    const headings = charts.flatMap((chart, index) => [
      heading(`top:4px;left:${50 * index}%`, chart.title, []),
      heading(`top:24px;left:${50 * index}%`, "", chart.legend),
    ])
    return {root: new models.Row({children: charts.map(chartPanel), sizing_mode: "stretch_width"}), headings}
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

  return {show}
})()
