// Each kind of call, through the JavaScript SDK that the first argument names.
import assert from "node:assert/strict";

const { Sandbox, Template, CommandExitError, TimeoutError, NotFoundError, waitForPort } =
  await import(process.argv[2]);
const name = process.argv[2];

const site = Template({ fileContextPath: process.cwd() })
  .fromImage("busybox")
  .copy("index.html", "www/")
  .setStartCmd("httpd -f -p 8000 -h www", waitForPort(8000));
await Template.build(site, name);
assert.equal(await Template.exists(name), true);

const sandbox = await Sandbox.create(name, { metadata: { "sdk a": name }, envs: { A: "b" } });
const { commands, files, pty } = sandbox;
assert.equal((await commands.run("echo $USER $A")).stdout, "user b\n");
await assert.rejects(commands.run("exit 3"), (e) => e instanceof CommandExitError && e.exitCode === 3);
await assert.rejects(commands.run("sleep 100", { timeoutMs: 200 }), TimeoutError);
assert.equal((await commands.run("head -c 5000000 /dev/zero")).stdout.length, 5000000);

const head = await commands.run("head -n 1", { background: true, stdin: true });
assert.ok((await commands.list()).some((each) => each.pid === head.pid));
await commands.sendStdin(head.pid, "line\n");
assert.equal((await head.wait()).stdout, "line\n");

let shown = "";
const terminal = await pty.create({ rows: 9, cols: 40, onData: (data) => (shown += Buffer.from(data)) });
await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /9 40/);

let onEvent;
const event = new Promise((resolve) => (onEvent = resolve));
const watcher = await files.watchDir("/tmp", onEvent);
await files.write([{ path: "/tmp/a", data: "one" }, { path: '/tmp/b/"c"', data: "" }]);
assert.equal((await event).name, "a");
await watcher.stop();
assert.deepEqual([await files.read("/tmp/a"), await files.read('/tmp/b/"c"')], ["one", ""]);
await files.rename("/tmp/a", "/tmp/d");
assert.deepEqual((await files.list("/tmp", { depth: 2 })).map((each) => each.name), ["b", '"c"', "d"]);
assert.equal((await files.getInfo("/tmp/d")).size, 3);
await assert.rejects(files.read("/tmp/a"), NotFoundError);
const form = new FormData();
form.append("file", new Blob(["signed"]));
assert.equal((await fetch(await sandbox.uploadUrl("e"), { method: "POST", body: form })).status, 200);
assert.equal(await (await fetch(await sandbox.downloadUrl("e"))).text(), "signed");

const headers = {
  "E2b-Sandbox-Id": sandbox.sandboxId,
  "E2b-Sandbox-Port": "8000",
  "E2b-Traffic-Access-Token": sandbox.trafficAccessToken,
};
assert.equal(await (await fetch(process.env.E2B_SANDBOX_URL, { headers })).text(), "page");

await sandbox.pause();
const listed = await Sandbox.list({ query: { metadata: { "sdk a": name } } }).nextItems();
assert.deepEqual(listed.map((each) => [each.sandboxId, each.state]), [[sandbox.sandboxId, "paused"]]);
await (await Sandbox.connect(sandbox.sandboxId)).setTimeout(60_000);
assert.equal((await sandbox.getMetrics()).length, 1);
assert.equal(await sandbox.isRunning(), true);
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);
