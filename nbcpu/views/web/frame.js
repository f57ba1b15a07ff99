// Starts a frame: finds the shared scripts, unpacks them and draws. Until then, or failing that, the picture stays.
(async () => {
  const {library, payload} = document.body.dataset
  const unpack = (packed) => {
    const text = atob(packed), bytes = new Uint8Array(text.length)
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index)
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text()
  }
  const find = (page) => page?.querySelector(`[data-nbcpu-library="${library}"]`)?.dataset.packed
  let packed
  // The widget that holds the scripts may be shown after this one.
  for (let wait = 20; !(packed = find(document) ?? find(frameElement?.ownerDocument)); wait *= 1.5) {
    if (wait > 20000) return
    await new Promise((resume) => setTimeout(resume, wait))
  }
  const [scripts, data] = await Promise.all([unpack(packed), unpack(payload)])
  document.head.append(Object.assign(document.createElement("script"), {textContent: scripts}))
  await nbcpu.show(JSON.parse(data))
  document.querySelector("img")?.remove()
  if (frameElement?.previousElementSibling?.matches(".nbcpu-stand-in")) frameElement.previousElementSibling.hidden = true
  document.body.dataset.drawn = "true"
})()
