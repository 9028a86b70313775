// Plays CartPole with an ONNX export that sees the cart's position and the pole's angle, and no velocity.
// The page needs onnxruntime-web as `ort`, and the elements #cartpole, #wipe, #amnesia and #status.

const canvas = document.getElementById("cartpole");
const status = document.getElementById("status");

// One step of an episode. The export remembers nothing, so its state is kept here and sent back.
class Actor {
  static async load(folder) {
    const description = await (await fetch(`${folder}/policy.json`)).json();
    return new Actor(await ort.InferenceSession.create(`${folder}/policy.onnx`), description.state_size);
  }

  constructor(session, stateSize) {
    this.session = session;
    this.state = new ort.Tensor("float32", new Float32Array(stateSize), [1, stateSize]);
    this.isFirst = true;
  }

  // The export ignores `state` where `is_first` is true.
  reset() {
    this.isFirst = true;
  }

  async act(observation) {
    const isFirst = this.isFirst;
    this.isFirst = false;
    const outputs = await this.session.run({
      observation: new ort.Tensor("float32", Float32Array.from(observation), [1, observation.length]),
      state: this.state,
      is_first: new ort.Tensor("bool", [isFirst], [1]),
    });
    if (!outputs.valid.data[0]) {
      this.isFirst ||= isFirst;
      throw new Error(`The policy refused the observation ${observation}.`);
    }
    this.state = outputs.next_state;
    return outputs.action.data[0];
  }
}

// Barto, Sutton and Anderson's cart and pole, with Gymnasium's constants.
class CartPole {
  constructor() {
    [this.position, this.speed, this.angle, this.spin] = [0, 0, 0, 0].map(() => 0.1 * Math.random() - 0.05);
    this.steps = 0;
  }

  step(action) {
    const [gravity, totalMass, poleMass, halfLength, seconds] = [9.8, 1.1, 0.1, 0.5, 0.02];
    const [sin, cos] = [Math.sin(this.angle), Math.cos(this.angle)];
    const push = ((action ? 10 : -10) + poleMass * halfLength * this.spin ** 2 * sin) / totalMass;
    const turning = (gravity * sin - cos * push) / (halfLength * (4 / 3 - (poleMass * cos ** 2) / totalMass));
    this.position += seconds * this.speed;
    this.speed += seconds * (push - (poleMass * halfLength * turning * cos) / totalMass);
    this.angle += seconds * this.spin;
    this.spin += seconds * turning;
    this.steps += 1;
  }

  get hasFallen() {
    return Math.abs(this.position) > 2.4 || Math.abs(this.angle) > (12 * Math.PI) / 180;
  }

  draw() {
    const pen = canvas.getContext("2d");
    const scale = canvas.width / 4.8;
    const [x, y] = [canvas.width / 2 + scale * this.position, canvas.height - 30];
    pen.clearRect(0, 0, canvas.width, canvas.height);
    pen.fillStyle = "#444";
    pen.fillRect(0, y + 12, canvas.width, 1);
    pen.fillRect(x - 25, y - 12, 50, 24);
    Object.assign(pen, { strokeStyle: "#c8853c", lineWidth: 8, lineCap: "round" });
    pen.beginPath();
    pen.moveTo(x, y);
    pen.lineTo(x + scale * Math.sin(this.angle), y - scale * Math.cos(this.angle));
    pen.stroke();
  }
}

async function play() {
  const actor = await Actor.load(canvas.dataset.export);
  let [wipes, falls] = [0, 0];
  document.getElementById("wipe").onclick = () => {
    actor.reset();
    wipes += 1;
  };
  for (;;) {
    const env = new CartPole();
    actor.reset();
    while (!env.hasFallen && env.steps < 500) {
      if (document.getElementById("amnesia").checked) actor.reset();
      env.step(await actor.act([env.position, env.angle]));
      env.draw();
      falls += env.hasFallen;
      status.textContent = `Step ${env.steps} of 500. Wipes: ${wipes}. Falls: ${falls}.`;
      await new Promise((wake) => setTimeout(wake, 20));
    }
  }
}

play().catch((error) => {
  status.textContent = `The policy cannot run: ${error.message}. Open this page from a web server.`;
});
