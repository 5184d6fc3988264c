/** A widget's model. `State` has the synced traits of its class in gpulab/notebook. */

import type { IWidgetManager, WidgetModel } from "@jupyter-widgets/base";
import type { Kernel, KernelMessage } from "@jupyterlab/services";

export type Bytes = DataView<ArrayBuffer>;
type Trait<State> = keyof State & string;

/** What anywidget gives a module. `Asked` and `Answer` are the messages to the kernel and from it. */
export interface Model<State, Asked = never, Answer = never> {
  get<Name extends Trait<State>>(name: Name): State[Name];
  get(name: "_own_id"): string;
  set<Name extends Trait<State>>(name: Name, value: State[Name]): void;
  save_changes(): void;
  send(message: Asked): void;
  on(event: `change:${Trait<State>}` | "comm_live_update", listener: () => void): void;
  on(event: "msg:custom", listener: (message: Answer, buffers: Bytes[]) => void): void;
  /** Only JupyterLab's has a `kernel`. */
  widget_manager: IWidgetManager & { kernel?: Kernel.IKernelConnection | null };
}

/** A bundle's default export. `render` may return what undoes it. */
export interface Widget<Own> {
  render(view: { model: Own; el: HTMLElement }): Promise<void | (() => void)>;
}

export function setTrait<State, Name extends Trait<State>>(
  model: Model<State, never, unknown>,
  name: Name,
  value: State[Name],
): void {
  model.set(name, value);
  model.save_changes();
}

/** Calls `draw` now and whenever one of the traits changes. */
export function follow<State>(model: Model<State, never, unknown>, names: Trait<State>[], draw: () => void): void {
  for (const name of names) model.on(`change:${name}`, draw);
  draw();
}

/** The widget manager's model, of which anywidget gives a module only a part. */
export const ownModel = <State>(model: Model<State, never, unknown>): Promise<WidgetModel> =>
  model.widget_manager.get_model(model.get("_own_id"));

/**
 * anywidget gives a model two seconds to start. If a busy browser takes longer, it still draws the
 * widget, but fails on every later message. Then this takes the messages past it, and catches up.
 */
export async function keepListening<State>(model: Model<State, never, unknown>): Promise<void> {
  const own = await ownModel(model);
  try {
    await own._handle_comm_msg?.({ content: { data: {} } } as KernelMessage.ICommMsgMsg);
  } catch {
    const plain: WidgetModel = Object.getPrototypeOf(Object.getPrototypeOf(own));
    own._handle_comm_msg = plain._handle_comm_msg.bind(own);
    own.comm?.on_msg(own._handle_comm_msg);
    own.comm?.send({ method: "request_state" });
  }
}
