// The server writes and escapes all the HTML. This only fetches it again.
async function refresh() {
  try {
    const reply = await fetch("live", {signal: AbortSignal.timeout(5000)});
    if (!reply.ok) throw new Error(reply.statusText);
    const html = await reply.text();
    // Replacing the page would drop a selection, such as a key's id that is being copied.
    if (getSelection().isCollapsed) document.querySelector("main").innerHTML = html;
    document.body.className = "live";
  } catch {
    document.body.className = "lost";
  }
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);
