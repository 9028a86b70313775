/* Plays one episode of CartPole with an exported policy, through TensorFlow's C API.
 *
 * The policy sees the cart's position and the pole's angle, and must remember the velocities.
 * Usage: cartpole SAVED_MODEL_FOLDER. Prints "position angle action" for each step, and then the return.
 */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

enum { OBSERVATION, STATE, IS_FIRST, NUM_INPUTS };
enum { ACTION, NEXT_STATE, VALID, NUM_OUTPUTS };
enum { MAX_STEPS = 500 };

typedef struct {
  double position, velocity, angle, spin;
} CartPole;

/* Pushes the cart for 20 ms, with the constants of CartPole-v1. False once the episode has ended. */
static bool push(CartPole *env, int action) {
  const double gravity = 9.8, pole_mass = 0.1, mass = 1.1, arm = 0.5, seconds = 0.02;
  const double sine = sin(env->angle), cosine = cos(env->angle);
  const double thrust = ((action ? 10 : -10) + pole_mass * arm * env->spin * env->spin * sine) / mass;
  const double turn = (gravity * sine - cosine * thrust) / (arm * (4.0 / 3 - pole_mass * cosine * cosine / mass));
  env->position += seconds * env->velocity;
  env->velocity += seconds * (thrust - pole_mass * arm * turn * cosine / mass);
  env->angle += seconds * env->spin;
  env->spin += seconds * turn;
  return fabs(env->position) <= 2.4 && fabs(env->angle) <= 12 * acos(-1) / 180;
}

static void fail(const char *problem, const char *detail) {
  fprintf(stderr, "%s: %s\n", problem, detail);
  exit(EXIT_FAILURE);
}

static void check(TF_Status *status, const char *problem) {
  if (TF_GetCode(status) != TF_OK) fail(problem, TF_Message(status));
}

/* `saved_model_cli show --all --dir FOLDER` lists these names. */
static TF_Output find(TF_Graph *graph, const char *name) {
  TF_Output tensor = {TF_GraphOperationByName(graph, name), 0};
  if (!tensor.oper) fail("The model has no tensor of this name", name);
  return tensor;
}

/* Zeros of shape [1], or of shape [1, width] if width is positive. */
static TF_Tensor *zeros(TF_DataType type, int64_t width) {
  const int64_t shape[] = {1, width};
  const size_t bytes = TF_DataTypeSize(type) * (size_t)(width > 0 ? width : 1);
  TF_Tensor *tensor = TF_AllocateTensor(type, shape, width > 0 ? 2 : 1, bytes);
  memset(TF_TensorData(tensor), 0, bytes);
  return tensor;
}

int main(int argc, char **argv) {
  if (argc != 2) fail("Usage", "cartpole SAVED_MODEL_FOLDER");
  TF_Status *status = TF_NewStatus();
  TF_Graph *graph = TF_NewGraph();
  TF_SessionOptions *options = TF_NewSessionOptions();
  const char *tag = "serve";
  TF_Session *session = TF_LoadSessionFromSavedModel(options, NULL, argv[1], &tag, 1, graph, NULL, status);
  check(status, "Cannot load the model");

  const TF_Output feeds[] = {find(graph, "observation"), find(graph, "state"), find(graph, "is_first")};
  const TF_Output fetches[] = {find(graph, "serving_default/action"), find(graph, "serving_default/next_state"),
                               find(graph, "serving_default/valid")};
  int64_t state_shape[2];
  TF_GraphGetTensorShape(graph, feeds[STATE], state_shape, 2, status);
  check(status, "Cannot read the size of the state");

  TF_Tensor *inputs[] = {zeros(TF_FLOAT, 2), zeros(TF_FLOAT, state_shape[1]), zeros(TF_BOOL, 0)};
  CartPole env = {.position = 0.01, .angle = -0.02};
  int steps = 0;
  for (bool upright = true; upright && steps < MAX_STEPS; steps++) {
    float *observation = TF_TensorData(inputs[OBSERVATION]);
    observation[0] = (float)env.position;
    observation[1] = (float)env.angle;
    *(bool *)TF_TensorData(inputs[IS_FIRST]) = steps == 0;

    TF_Tensor *outputs[NUM_OUTPUTS];
    TF_SessionRun(session, NULL, feeds, inputs, NUM_INPUTS, fetches, outputs, NUM_OUTPUTS, NULL, 0, NULL, status);
    check(status, "The step failed");
    if (!*(bool *)TF_TensorData(outputs[VALID])) fail("The step failed", "the model flagged its input as bad");
    const int action = *(int32_t *)TF_TensorData(outputs[ACTION]);
    printf("%.9g %.9g %d\n", observation[0], observation[1], action);
    upright = push(&env, action);

    /* The model remembers nothing: its next state is the next step's input. */
    TF_DeleteTensor(inputs[STATE]);
    inputs[STATE] = outputs[NEXT_STATE];
    TF_DeleteTensor(outputs[ACTION]);
    TF_DeleteTensor(outputs[VALID]);
  }
  printf("return %d\n", steps);

  for (int i = 0; i < NUM_INPUTS; i++) TF_DeleteTensor(inputs[i]);
  TF_CloseSession(session, status);
  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteGraph(graph);
  TF_DeleteStatus(status);
  return EXIT_SUCCESS;
}
