// CUB's histogram of int32 values in 256 bins, on the default stream.
#include <cub/device/device_histogram.cuh>

extern "C" int count(void* room, size_t room_bytes, const int* values, size_t length, int* counts) {
  return cub::DeviceHistogram::HistogramEven(room, room_bytes, values, counts, 257, 0, 256, int(length));
}
