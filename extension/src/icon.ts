import { LabIcon } from "@jupyterlab/ui-components";

const tiles = [3, 9.5, 16].flatMap((y) =>
  [3, 9.5, 16].map((x) => {
    const fill = x === 9.5 && y === 9.5 ? "#f28e2b" : "#3b8bd9";
    return `<rect x="${x}" y="${y}" width="5" height="5" rx="1" fill="${fill}"/>`;
  }),
);

export const icon = new LabIcon({
  name: "gpulab:tiles",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">${tiles.join("")}</svg>`,
});
