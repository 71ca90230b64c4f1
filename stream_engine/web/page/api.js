// Talking to the engine, and showing what it replies to an order.

export async function call(path, body) {
  const headers = sessionStorage.token ? { Authorization: `Bearer ${sessionStorage.token}` } : {};
  const request = body
    ? { method: "POST", headers: { ...headers, "Content-Type": "application/json" }, body: JSON.stringify(body) }
    : { headers, signal: AbortSignal.timeout(10000) };
  const response = await fetch(`api/${path}`, request);
  if (!response.ok) throw Object.assign(new Error((await response.json()).detail), { status: response.status });
  return response;
}

let hiding;

export async function order(path, body, control, describe = (reply) => reply.message) {
  const toast = document.getElementById("toast");
  let done = true;
  control.inert = true;
  try {
    toast.textContent = describe(await (await call(path, body)).json()).replace("An operator ", "Done: ");
  } catch (error) {
    [toast.textContent, done] = [error.message, false];
  }
  control.inert = false;
  [toast.className, toast.hidden] = [done ? "" : "bad", false];
  clearTimeout(hiding);
  hiding = setTimeout(() => (toast.hidden = true), done ? 4000 : 10000);
  return done;
}
